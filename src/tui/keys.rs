//! Maps key and mouse events to actions.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use ratatui::layout::Position;

use super::page::Page;

/// The number of rows that one notch of the mouse wheel scrolls.
const ROWS_PER_WHEEL_NOTCH: isize = 3;

/// A user command, independent of the key or button that issued it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    First,
    Last,
    Click(Position),
    /// Scrolls the pane at this position by this many rows. Positive is down.
    Scroll(Position, isize),
    Open,
    Back,
    NextPane,
    /// Shows a screen in the state in which it was left.
    SwitchPage(Page),
    /// Shows the current selection on another screen.
    RevealSelection(Page),
    /// Moves to the next channel (1) or the previous one (-1).
    StepChannel(isize),
    /// Moves to the next anomalous tag (1) or the previous one (-1).
    FindAnomaly(isize),
    /// Zooms in (1) or out (-1).
    Zoom(i8),
    Sort,
    ReverseSort,
    /// Keeps the newest row selected.
    Follow,
    Pause,
    Filter,
    Help,
    SaveView,
    SavePackets,
    Quit,
}

impl Action {
    /// Returns the action that is bound to `key`.
    pub fn from_key(key: KeyEvent) -> Option<Self> {
        use KeyCode::*;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return match key.code {
                Char('c') => Some(Self::Quit),
                Char('b' | 'u') => Some(Self::PageUp),
                Char('f' | 'd') => Some(Self::PageDown),
                _ => None,
            };
        }
        Some(match key.code {
            Up | Char('k') => Self::Up,
            Down | Char('j') => Self::Down,
            Left | Char('h') => Self::Left,
            Right | Char('l') => Self::Right,
            PageUp => Self::PageUp,
            PageDown => Self::PageDown,
            Home | Char('g') => Self::First,
            End | Char('G') => Self::Last,
            Enter => Self::Open,
            Esc | Backspace => Self::Back,
            Tab | BackTab => Self::NextPane,
            Char(digit @ '1'..='9') => Self::SwitchPage(*Page::TABS.get(digit as usize - '1' as usize)?),
            Char('c') => Self::RevealSelection(Page::Connections),
            Char('t') => Self::RevealSelection(Page::Tags),
            Char('b') => Self::RevealSelection(Page::Heartbeats),
            Char('m') => Self::RevealSelection(Page::Messages),
            Char('[') => Self::StepChannel(-1),
            Char(']') => Self::StepChannel(1),
            Char('N') => Self::FindAnomaly(-1),
            Char('n') => Self::FindAnomaly(1),
            Char('+' | '=') => Self::Zoom(1),
            Char('-') => Self::Zoom(-1),
            Char('s') => Self::Sort,
            Char('S') => Self::ReverseSort,
            Char('f') => Self::Follow,
            Char('p' | ' ') => Self::Pause,
            Char('/') => Self::Filter,
            Char('?') | F(1) => Self::Help,
            Char('e') => Self::SaveView,
            Char('w') => Self::SavePackets,
            Char('q') => Self::Quit,
            _ => return None,
        })
    }

    /// Returns the action that is bound to the button or wheel event `mouse`.
    pub fn from_mouse(mouse: MouseEvent) -> Option<Self> {
        let position = Position::new(mouse.column, mouse.row);
        match mouse.kind {
            MouseEventKind::Down(MouseButton::Left) => Some(Self::Click(position)),
            MouseEventKind::Down(MouseButton::Right) => Some(Self::Back),
            MouseEventKind::ScrollUp => Some(Self::Scroll(position, -ROWS_PER_WHEEL_NOTCH)),
            MouseEventKind::ScrollDown => Some(Self::Scroll(position, ROWS_PER_WHEEL_NOTCH)),
            _ => None,
        }
    }

    /// Returns the position of the pointer if the action is a click or a scroll.
    pub fn get_mouse_position(self) -> Option<Position> {
        match self {
            Self::Click(position) | Self::Scroll(position, _) => Some(position),
            _ => None,
        }
    }
}
