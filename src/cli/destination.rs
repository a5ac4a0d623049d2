//! A path whose contents are prepared in a file without a name, and then replaced in one step.
//!
//! The operating system frees such a file however the process ends, so no signal leaves a partial output behind.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::paths::{format_path, get_parent_directory};
use super::privileges;

/// The Unix permissions of an output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileMode {
    /// Only the owner has access, whatever the mode of a replaced file. This is for files that contain packets.
    Private = 0o600,
    /// A replaced file keeps its mode, and the umask determines that of a new one.
    Default = 0o666,
}

/// The location of a regular file, which need not exist yet.
pub struct Destination {
    /// This is not a symbolic link.
    path: PathBuf,
    /// The name that a new file has for the moment before it is renamed to `path`.
    temporary_path: PathBuf,
    mode: FileMode,
    replaced_metadata: Option<Metadata>,
    /// The file at `path`, if it may be overwritten where it cannot be replaced.
    open_file: Option<File>,
    /// Whether only `open_file` can give the contents their name and owner.
    must_overwrite: bool,
}

impl Destination {
    /// Validates `path`, whose last component must not be a symbolic link. This does not change the file system.
    pub fn new(path: PathBuf, mode: FileMode) -> Result<Self> {
        let directory = get_parent_directory(&path);
        ensure!(directory.is_dir(), "the directory {} does not exist; create it first", format_path(directory));
        Ok(Self {
            temporary_path: directory.join(format!(".amqpscope-{:x}", RandomState::new().hash_one(&path))),
            replaced_metadata: path.metadata().ok(),
            path,
            mode,
            open_file: None,
            must_overwrite: false,
        })
    }

    #[cfg_attr(not(feature = "live"), allow(dead_code))]
    pub fn get_temporary_path(&self) -> &Path {
        &self.temporary_path
    }

    /// Returns whether the directory stays writable after privileges are dropped.
    pub fn is_replaceable(&self) -> io::Result<bool> {
        privileges::is_writable_by_invoking_user(get_parent_directory(&self.path))
    }

    /// Opens the file without truncating it, so that [`Self::publish_file`] can overwrite it if replacing it would fail
    /// or change its owner. That applies to a bind mount, a read-only directory and another user's file.
    pub fn allow_overwriting(&mut self) -> io::Result<()> {
        if self.is_replaceable()? {
            self.open_file = File::options().write(true).open(&self.path).ok();
            let is_shared = self.open_file.is_some() && self.mode == FileMode::Default;
            self.must_overwrite = is_shared && self.set_owner(&self.create_file()?).is_err();
            return Ok(());
        }
        let file = self.build_open_options().create(true).truncate(false).open(&self.path)?;
        if self.mode == FileMode::Private || self.replaced_metadata.is_none() {
            self.set_permissions(&file)?;
            self.set_owner(&file)?;
        }
        self.open_file = Some(file);
        self.must_overwrite = true;
        Ok(())
    }

    /// Creates a file without a name, with the mode and, where permitted, the owner that the output must have.
    pub fn create_file(&self) -> io::Result<File> {
        if self.must_overwrite {
            return tempfile::tempfile();
        }
        // Only the error's kind is kept, because its message names the temporary file.
        let file = platform::create_unnamed_file(get_parent_directory(&self.path), self.mode as u32)
            .map_err(|error| io::Error::from(error.kind()))?;
        self.copy_attributes(&file);
        Ok(file)
    }

    /// Gives the contents of `file`, which came from [`Self::create_file`], the destination's name. Returns a handle to
    /// the named file, positioned at its end.
    pub fn publish_file(&self, file: File) -> io::Result<File> {
        let _blocked_signals = platform::block_signals();
        if self.must_overwrite {
            return self.overwrite_file(&file);
        }
        self.replace_file(&file).or_else(|error| {
            _ = fs::remove_file(&self.temporary_path);
            match error.kind() {
                ErrorKind::ResourceBusy | ErrorKind::PermissionDenied if self.open_file.is_some() => {
                    self.overwrite_file(&file)
                }
                _ => Err(error),
            }
        })
    }

    fn replace_file(&self, file: &File) -> io::Result<File> {
        // A link cannot replace a file, so the temporary name is needed only if there is one.
        if platform::link_file(file, &self.path).is_ok() {
            return file.try_clone();
        }
        let named_file = match platform::link_file(file, &self.temporary_path) {
            Ok(()) => file.try_clone()?,
            // The file system cannot name an existing file, as on NFS.
            Err(_) => {
                let copy = self.build_open_options().create_new(true).open(&self.temporary_path)?;
                self.copy_attributes(&copy);
                copy_contents(file, copy)?
            }
        };
        fs::rename(&self.temporary_path, &self.path)?;
        Ok(named_file)
    }

    fn overwrite_file(&self, source: &File) -> io::Result<File> {
        let file = self.open_file.as_ref().ok_or(ErrorKind::PermissionDenied)?.try_clone()?;
        if self.mode == FileMode::Private && !platform::is_private(&file.metadata()?) {
            self.set_permissions(&file)?;
        }
        file.set_len(0)?;
        copy_contents(source, file)
    }

    fn build_open_options(&self) -> fs::OpenOptions {
        let mut options = File::options();
        options.write(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, self.mode as u32);
        options
    }

    /// Errors are ignored, because some file systems have no modes, and only root can give a file away.
    fn copy_attributes(&self, file: &File) {
        _ = self.set_permissions(file);
        _ = self.set_owner(file);
    }

    fn set_permissions(&self, file: &File) -> io::Result<()> {
        match (self.mode, &self.replaced_metadata) {
            #[cfg(unix)]
            (FileMode::Private, _) => {
                file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(FileMode::Private as u32))
            }
            (_, Some(metadata)) => file.set_permissions(metadata.permissions()),
            (_, None) => Ok(()),
        }
    }

    /// A replaced file keeps its owner, except that a private one must be readable by the user who invoked `sudo`.
    fn set_owner(&self, file: &File) -> io::Result<()> {
        match &self.replaced_metadata {
            #[cfg(unix)]
            Some(metadata) if self.mode == FileMode::Default || !privileges::is_under_sudo() => {
                use std::os::unix::fs::{MetadataExt, fchown};
                fchown(file, None, Some(metadata.gid())).and(fchown(file, Some(metadata.uid()), None))
            }
            _ => privileges::chown_to_sudo_user(file),
        }
    }
}

fn copy_contents(mut source: &File, mut destination: File) -> io::Result<File> {
    source.rewind()?;
    io::copy(&mut source, &mut destination)?;
    Ok(destination)
}

#[cfg(unix)]
mod platform {
    use std::fs::{File, Metadata, Permissions};
    use std::io;
    use std::os::unix::fs::PermissionsExt;
    use std::path::Path;

    use nix::sys::signal::{SigSet, SigmaskHow};

    pub fn create_unnamed_file(directory: &Path, mode: u32) -> io::Result<File> {
        #[cfg(target_os = "linux")]
        {
            use std::os::unix::fs::OpenOptionsExt;
            let mut options = File::options();
            options.read(true).write(true).mode(mode).custom_flags(nix::libc::O_TMPFILE);
            if let Ok(file) = options.open(directory) {
                return Ok(file);
            }
        }
        let _blocked_signals = block_signals();
        Ok(tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(directory)?.into_file())
    }

    /// Names `file`. This succeeds only for a file that Linux created with `O_TMPFILE`.
    pub fn link_file(file: &File, path: &Path) -> io::Result<()> {
        use nix::fcntl::{AT_FDCWD, AtFlags};
        let source = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
        Ok(nix::unistd::linkat(AT_FDCWD, source.as_str(), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?)
    }

    pub fn is_private(metadata: &Metadata) -> bool {
        metadata.permissions().mode() & 0o077 == 0
    }

    /// Restores the thread's signal mask when it is dropped.
    pub struct BlockedSignals(SigSet);

    impl Drop for BlockedSignals {
        fn drop(&mut self) {
            _ = self.0.thread_set_mask();
        }
    }

    /// Defers signals to this thread. A run that still has other threads handles the termination signals itself.
    pub fn block_signals() -> Option<BlockedSignals> {
        SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK).ok().map(BlockedSignals)
    }
}

#[cfg(not(unix))]
mod platform {
    use std::fs::{File, Metadata};
    use std::io;
    use std::path::Path;

    pub fn create_unnamed_file(directory: &Path, _mode: u32) -> io::Result<File> {
        tempfile::tempfile_in(directory)
    }

    pub fn link_file(_file: &File, _path: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn is_private(_metadata: &Metadata) -> bool {
        true
    }

    pub fn block_signals() -> Option<()> {
        None
    }
}
