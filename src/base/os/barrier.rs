//! An asymmetric memory fence: free on the common side, a system call on the rare one.

use std::sync::{
    LazyLock,
    atomic::{Ordering::SeqCst, compiler_fence, fence},
};

/// Whether [`light`] pairs with [`heavy`]. If not, the common side needs a full fence.
pub(crate) fn is_asymmetric() -> bool {
    static REGISTERED: LazyLock<bool> = LazyLock::new(|| membarrier(Command::Register));
    *REGISTERED
}

#[inline(always)]
pub(crate) fn light() {
    compiler_fence(SeqCst);
}

/// Acts as a full fence on every thread of the process.
pub(crate) fn heavy() {
    fence(SeqCst);
    if is_asymmetric() && !membarrier(Command::Run) {
        // Only a seccomp filter installed after registration can cause this. Processors drain
        // their stores within microseconds, so two timer ticks are ample.
        tracing::warn!("membarrier was forbidden after start-up; allow it in the seccomp filter");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    fence(SeqCst);
}

enum Command {
    /// `MEMBARRIER_CMD_PRIVATE_EXPEDITED`
    Run = 1 << 3,
    /// `MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED`
    Register = 1 << 4,
}

#[cfg(target_os = "linux")]
fn membarrier(command: Command) -> bool {
    // SAFETY: the call takes three integers and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_membarrier, command as libc::c_int, 0, 0) == 0 }
}

/// Wine has the call too, but there it may do nothing.
#[cfg(windows)]
fn membarrier(command: Command) -> bool {
    super::windows::flush_write_buffers();
    matches!(command, Command::Run) || !super::windows::is_wine()
}

#[cfg(not(any(target_os = "linux", windows)))]
fn membarrier(_: Command) -> bool {
    false
}
