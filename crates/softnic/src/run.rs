//! Runs one command on a fabric of its own, as a shell's user expects of a wrapper.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::error::cannot;
use crate::{Error, Fabric, Options};

/// Runs `command` on a new fabric, and returns its exit code, or 128 plus the signal that ended it.
///
/// Signals that would end this process are passed on to the command, and stay caught afterwards, so
/// call this last.
///
/// # Errors
/// If the fabric or the command cannot start, or if a rule was broken.
pub fn run(options: Options, command: &mut Command) -> Result<u8, Error> {
    let caught = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    let mut signals =
        SignalsInfo::<WithRawSiginfo>::new(caught).map_err(cannot("catch signals"))?;
    let fabric = Fabric::new(options)?;
    let action = format!("run {}", command.get_program().display());
    let mut child = fabric.configure(command).spawn().map_err(cannot(&action))?;
    let status = loop {
        if let Some(status) = child.try_wait().map_err(cannot(&action))? {
            break status;
        }
        // What the terminal sends reaches the command by itself.
        for info in signals
            .wait()
            .filter(|info| info.si_signo != SIGCHLD && info.si_code != libc::SI_KERNEL)
        {
            let _ = kill(Pid::from_raw(child.id() as i32), Signal::try_from(info.si_signo).ok());
        }
    };
    fabric.finish()?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
