//! Signal handling. A signal stops a capture or the UI, or is forwarded to the child process.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use platform::{SignalForwarder, terminate_child};
use signal_hook::{consts, flag};

const TERMINATION_SIGNALS: &[std::ffi::c_int] = &[
    consts::SIGINT,
    consts::SIGTERM,
    #[cfg(unix)]
    consts::SIGHUP,
];

/// Makes each termination signal set `stop_requested`, and makes a second SIGINT terminate the process.
pub fn register_stop_handlers(stop_requested: &Arc<AtomicBool>) -> io::Result<()> {
    // Handlers run in the order of registration, so the first SIGINT tests the flag before it sets it.
    let is_interrupted = Arc::<AtomicBool>::default();
    exit_on_interrupt_if(is_interrupted.clone())?;
    flag::register(consts::SIGINT, is_interrupted)?;
    register_termination_flag(stop_requested)
}

/// Returns a flag that a termination signal or SIGQUIT sets instead of terminating the process.
pub fn register_quit_flag() -> io::Result<Arc<AtomicBool>> {
    let quit_requested = Arc::<AtomicBool>::default();
    #[cfg(unix)]
    flag::register(consts::SIGQUIT, quit_requested.clone())?;
    register_termination_flag(&quit_requested)?;
    Ok(quit_requested)
}

/// Makes SIGINT terminate the process, as it does by default, whenever `condition` is set.
pub fn exit_on_interrupt_if(condition: Arc<AtomicBool>) -> io::Result<()> {
    flag::register_conditional_default(consts::SIGINT, condition).map(drop)
}

fn register_termination_flag(is_signaled: &Arc<AtomicBool>) -> io::Result<()> {
    for &signal in TERMINATION_SIGNALS {
        flag::register(signal, is_signaled.clone())?;
    }
    Ok(())
}

#[cfg(unix)]
mod platform {
    use std::io;
    use std::process::Child;

    use nix::libc::siginfo_t;
    use nix::sys::signal::{Signal, kill};
    use nix::unistd::Pid;
    use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    use signal_hook::iterator::SignalsInfo;
    use signal_hook::iterator::exfiltrator::WithRawSiginfo;

    /// Queues signals from the time of its creation, so that they can be forwarded to the child process.
    pub struct SignalForwarder {
        signals: SignalsInfo<WithRawSiginfo>,
        /// The first signal that requested termination.
        interruption: Option<Signal>,
    }

    impl SignalForwarder {
        pub fn new() -> io::Result<Self> {
            let signals = SignalsInfo::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
            Ok(Self { signals, interruption: None })
        }

        pub fn forward_signals(&mut self, child: &Child) {
            self.receive_signals(Some(child));
        }

        /// Returns the name of the first signal that has requested termination, whether or not it was forwarded.
        pub fn find_interruption(&mut self) -> Option<&'static str> {
            self.receive_signals(None);
            self.interruption.map(Signal::as_str)
        }

        /// Takes the queued signals, and forwards them to `child` if there is one.
        fn receive_signals(&mut self, child: Option<&Child>) {
            for info in self.signals.pending() {
                let Ok(signal) = Signal::try_from(info.si_signo) else { continue };
                if !matches!(info.si_signo, SIGUSR1 | SIGUSR2) {
                    self.interruption.get_or_insert(signal);
                }
                // The terminal sends keyboard signals to the whole process group. Forwarding one would deliver it
                // twice, and many programs skip their cleanup on a second SIGINT.
                if let Some(child) = child.filter(|_| !is_from_keyboard(&info)) {
                    send_signal(child, signal);
                }
            }
        }
    }

    fn is_from_keyboard(info: &siginfo_t) -> bool {
        #[cfg(target_os = "linux")]
        let is_from_terminal = info.si_code == nix::libc::SI_KERNEL;
        // Other systems do not identify the sender, so a foreground process assumes that it was the terminal.
        #[cfg(not(target_os = "linux"))]
        let is_from_terminal = nix::unistd::tcgetpgrp(io::stdin()) == Ok(nix::unistd::getpgrp());
        is_from_terminal && matches!(info.si_signo, SIGINT | SIGQUIT)
    }

    /// Sends SIGTERM to `child`.
    pub fn terminate_child(child: &mut Child) {
        send_signal(child, Signal::SIGTERM);
    }

    /// `child` must not have been reaped, or its process ID could have been reused.
    fn send_signal(child: &Child, signal: Signal) {
        _ = kill(Pid::from_raw(child.id().cast_signed()), signal);
    }
}

#[cfg(not(unix))]
mod platform {
    use std::process::Child;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    /// A Windows console sends Ctrl-C to all of its processes, so this only records it.
    pub struct SignalForwarder(Arc<AtomicBool>);

    impl SignalForwarder {
        pub fn new() -> std::io::Result<Self> {
            let is_interrupted = Arc::<AtomicBool>::default();
            signal_hook::flag::register(signal_hook::consts::SIGINT, is_interrupted.clone())?;
            Ok(Self(is_interrupted))
        }

        pub fn find_interruption(&mut self) -> Option<&'static str> {
            self.0.load(Relaxed).then_some("Ctrl-C")
        }

        pub fn forward_signals(&mut self, _child: &Child) {}
    }

    pub fn terminate_child(child: &mut Child) {
        _ = child.kill();
    }
}
