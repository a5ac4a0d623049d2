//! The passwords in command lines and statements that no sensitive name precedes.
//!
//! Each function takes the range of a marker in `text`.

use std::ops::Range;

use super::extent::{
    Nesting, ValueSyntax, delimit_value, get_window, get_word, is_blank, is_line_break, is_quote, skip_while,
};
use super::tokens::MAX_PORT_LENGTH;

/// Each option that takes a password, with words of which one must be in the same command. `-p` is otherwise a port.
const PASSWORD_OPTIONS: [(u8, &[&[u8]]); 4] = [
    (b'p', &[b"mysql", b"mariadb", b"mongo", b"sshpass", b"login", b"rabbitmq", b" -u ", b" --user"]),
    (b'P', &[b"sqlcmd", b"mosquitto", b"bcp "]),
    (b'a', &[b"redis-cli", b"valkey-cli"]),
    (b'w', &[b"ldap"]),
];
/// The number of bytes on each side of an option that are searched for the name of its program.
const MAX_COMMAND_LENGTH: usize = 256;

/// Returns the start of the argument at `offset`. It follows spaces, or the comma in a list of quoted arguments.
fn find_argument_start(text: &[u8], offset: usize) -> usize {
    let is_list = matches!(text[offset..], [b'"' | b'\'', b',', ..]);
    skip_while(text, if is_list { offset + 2 } else { offset }, is_blank)
}

/// Returns the range of the argument at `offset`, or after the delimiter there.
pub fn delimit_argument(text: &[u8], offset: usize, nesting: Nesting) -> Range<usize> {
    delimit_value(text, find_argument_start(text, offset), ValueSyntax::Word, nesting)
}

/// Returns the range of the argument of a one-letter option, if the program takes a password there.
pub fn find_password_argument(text: &[u8], marker: &Range<usize>, nesting: Nesting) -> Option<Range<usize>> {
    let (_, evidence) = PASSWORD_OPTIONS.iter().find(|(letter, _)| *letter == text[marker.end - 1])?;
    let preceding = text[..marker.start].iter().rev().take(MAX_COMMAND_LENGTH);
    let start = marker.start - preceding.take_while(|&&byte| !is_line_break(byte)).count();
    let following = get_window(text, marker.end, MAX_COMMAND_LENGTH);
    let command = &text[start..marker.end + skip_while(following, 0, |byte| !is_line_break(byte))];
    if !evidence.iter().any(|word| memchr::memmem::find(command, word).is_some()) {
        return None;
    }
    let word = get_word(following, find_argument_start(following, 0));
    let is_port = word
        .split(|&byte| byte == b':')
        .all(|part| part.len() <= MAX_PORT_LENGTH && part.iter().all(u8::is_ascii_digit));
    let is_long_option = following.starts_with(b"ass") || following.starts_with(b"ort");
    (!is_port && !is_long_option && !word.starts_with(b"-"))
        .then(|| delimit_argument(text, marker.end, nesting.with_quote(is_quote(text[marker.start]))))
}

/// Returns the range of the password in the argument `user:password` of an option.
pub fn find_login_password(text: &[u8], marker: &Range<usize>, nesting: Nesting) -> Option<Range<usize>> {
    let window = get_window(text, marker.end, MAX_COMMAND_LENGTH);
    let user_start = find_argument_start(window, 0);
    let user_end = skip_while(window, user_start, |byte| byte != b':' && !byte.is_ascii_whitespace());
    // A container's `--user 1000:1000` names a user and a group.
    let has_password = matches!(window[user_end..], [b':', next, ..] if next != b'/')
        && window[user_start..user_end].iter().any(u8::is_ascii_alphabetic);
    has_password.then(|| {
        let argument = delimit_argument(text, marker.end, nesting);
        (marker.end + user_end + 1).min(argument.end)..argument.end
    })
}

/// Returns the range of the second argument of a subcommand of `rabbitmqctl`, whose first argument is a user.
pub fn find_second_argument(text: &[u8], marker: &Range<usize>, nesting: Nesting) -> Option<Range<usize>> {
    let window = get_window(text, marker.end, MAX_COMMAND_LENGTH);
    let user_length = skip_while(window, 0, |byte| !byte.is_ascii_whitespace());
    let is_command = text[..marker.start].ends_with(b"ctl ") && window.get(user_length) == Some(&b' ');
    is_command.then(|| delimit_argument(text, marker.end + user_length, nesting))
}
