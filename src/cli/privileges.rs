//! Drops the privileges that live capture needs, before untrusted packets are parsed or a child process is started.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

#[cfg(unix)]
use nix::unistd::{self, Gid, Uid};

/// A list of environment variables, as names and values.
pub type Environment = Vec<(OsString, OsString)>;

/// Returns the user and group that invoked `sudo`, if this process is root because of it.
#[cfg(unix)]
fn get_sudo_user() -> Option<(Uid, Gid)> {
    let parse_id = |variable| std::env::var(variable).ok()?.parse().ok();
    let uid = Uid::from_raw(parse_id("SUDO_UID")?);
    let gid = Gid::from_raw(parse_id("SUDO_GID")?);
    (unistd::getuid().is_root() && !uid.is_root()).then_some((uid, gid))
}

#[cfg(unix)]
pub fn is_under_sudo() -> bool {
    get_sudo_user().is_some()
}

/// Returns whether the user to whom a live capture drops its privileges can create files in `directory`.
#[cfg_attr(not(unix), expect(unused_variables))]
pub fn is_writable_by_invoking_user(directory: &Path) -> std::io::Result<bool> {
    #[cfg(unix)]
    {
        use nix::fcntl::{AT_FDCWD, AtFlags};
        let access = unistd::AccessFlags::W_OK | unistd::AccessFlags::X_OK;
        let is_writable = || unistd::faccessat(AT_FDCWD, directory, access, AtFlags::AT_EACCESS).is_ok();
        let Some((uid, gid)) = get_sudo_user() else { return Ok(is_writable()) };
        let (own_uid, own_gid) = (unistd::geteuid(), unistd::getegid());
        adopt_supplementary_groups(uid, gid)?;
        unistd::setegid(gid)?;
        unistd::seteuid(uid)?;
        let result = is_writable();
        unistd::seteuid(own_uid)?;
        unistd::setegid(own_gid)?;
        Ok(result)
    }
    #[cfg(not(unix))]
    Ok(true)
}

#[cfg(unix)]
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn adopt_supplementary_groups(uid: Uid, gid: Gid) -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    match unistd::User::from_uid(uid).ok().flatten() {
        Some(user) => unistd::initgroups(&std::ffi::CString::new(user.name)?, gid)?,
        // A container may have no user database.
        None => unistd::setgroups(&[gid])?,
    }
    Ok(())
}

/// Transfers `file` to the user who invoked `sudo`. Without `sudo`, it does nothing.
#[cfg_attr(not(unix), expect(unused_variables))]
pub fn chown_to_sudo_user(file: &File) -> std::io::Result<()> {
    #[cfg(unix)]
    if let Some((uid, gid)) = get_sudo_user() {
        unistd::fchown(file, Some(uid), Some(gid))?;
    }
    Ok(())
}

/// Returns the invoking user's values of the variables that `sudo` or the dynamic loader changed, for a child process.
/// It must be called before privileges are dropped.
#[cfg_attr(not(unix), expect(unused_mut))]
pub fn recover_user_environment() -> Environment {
    let mut variables = Vec::new();
    #[cfg(target_os = "linux")]
    variables.extend(read_removed_variables().unwrap_or_default());
    #[cfg(unix)]
    if let Some(user) = get_sudo_user().and_then(|(uid, _)| unistd::User::from_uid(uid).ok()?) {
        variables.push(("HOME".into(), user.dir.into()));
        variables.extend(["USER", "LOGNAME"].map(|name| (name.into(), user.name.as_str().into())));
    }
    variables
}

/// Returns the variables, such as `LD_LIBRARY_PATH` and `TMPDIR`, that the dynamic loader removes from an executable
/// with file capabilities. The kernel's copy of the initial environment still has them.
#[cfg(target_os = "linux")]
fn read_removed_variables() -> Option<Environment> {
    use std::os::unix::ffi::OsStringExt;

    use nix::sys::prctl::{get_dumpable, set_dumpable};
    // Only a dumpable process may read the file. Its capabilities prevent other processes from tracing it meanwhile.
    let was_dumpable = get_dumpable().ok()?;
    set_dumpable(true).ok()?;
    let initial_environment = std::fs::read("/proc/self/environ");
    set_dumpable(was_dumpable).ok()?;
    let parse_removed_variable = |entry: &[u8]| {
        let mut parts = entry.splitn(2, |&byte| byte == b'=').map(|part| OsString::from_vec(part.into()));
        let name = parts.next()?;
        let value = parts.next()?;
        (!name.is_empty() && std::env::var_os(&name).is_none()).then_some((name, value))
    };
    Some(initial_environment.ok()?.split(|&byte| byte == 0).filter_map(parse_removed_variable).collect())
}

/// Switches to the invoking user, and drops all capabilities that writing the outputs does not need.
///
/// It must be called before any thread is started, because Linux capabilities are per thread.
#[cfg(feature = "live")]
pub fn drop_privileges() -> anyhow::Result<()> {
    #[cfg(unix)]
    switch_to_invoking_user()?;
    #[cfg(target_os = "linux")]
    drop_capabilities()?;
    Ok(())
}

#[cfg(all(feature = "live", unix))]
fn switch_to_invoking_user() -> anyhow::Result<()> {
    if let Some((uid, gid)) = get_sudo_user() {
        adopt_supplementary_groups(uid, gid)?;
    }
    // Without `sudo`, switching to the real IDs reverts a set-user-ID or set-group-ID bit.
    let (uid, gid) = get_sudo_user().unwrap_or((unistd::getuid(), unistd::getgid()));
    if uid != unistd::geteuid() || gid != unistd::getegid() {
        unistd::setgid(gid)?;
        unistd::setuid(uid)?;
    }
    Ok(())
}

#[cfg(all(feature = "live", target_os = "linux"))]
fn drop_capabilities() -> anyhow::Result<()> {
    use caps::{CapSet, Capability};
    // Root retains `CAP_DAC_OVERRIDE`, so that it can still write its outputs to any directory.
    let mut retained = caps::read(None, CapSet::Permitted)?;
    retained.retain(|capability| *capability == Capability::CAP_DAC_OVERRIDE && unistd::geteuid().is_root());
    caps::set(None, CapSet::Effective, &retained)?;
    caps::set(None, CapSet::Permitted, &retained)?;
    caps::clear(None, CapSet::Inheritable)?;
    Ok(())
}
