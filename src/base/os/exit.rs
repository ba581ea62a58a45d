//! How processes end: running code at this one's exit, and asking how another one ended.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::{
    event::{self, PollFd, PollFlags, Timespec},
    process::{self, WaitId, WaitIdOptions},
};

/// How long a process whose socket has closed gets to end, and then to be reaped by a parent other than
/// the consumer. Each takes microseconds on an idle machine.
const SOON: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// Has `exit` run the handler, in this process and in children that are forked later.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function that cannot unwind, and Rust destroys no static at exit.
    unsafe { libc::atexit(handler) };
}

/// Whether the kernel says that this process, whose socket has closed, exited by itself.
pub(crate) fn has_exited(pidfd: BorrowedFd<'_>) -> bool {
    let wait_for = |events| _ = event::poll(&mut [PollFd::new(&pidfd, events)], Some(&SOON));
    wait_for(PollFlags::IN);
    // This leaves a child of ours for the program to reap.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if let Ok(status) = process::waitid(WaitId::PidFd(pidfd), peek) {
        return status.is_some_and(|status| status.exited());
    }
    if status_once_reaped(pidfd) == Some(None) {
        wait_for(PollFlags::HUP);
    }
    status_once_reaped(pidfd).flatten().is_some_and(|status| libc::WIFEXITED(status))
}

/// The status that `waitpid` gave, which Linux keeps from 6.15 on. The outer `None` means that the kernel
/// cannot tell, and the inner that the process has not been reaped.
fn status_once_reaped(pidfd: BorrowedFd<'_>) -> Option<Option<i32>> {
    /// The first version of the kernel's `struct pidfd_info`.
    #[repr(C)]
    struct Info {
        mask: u64,
        ids: [u32; 13],
        exit_code: i32,
    }
    const PIDFD_INFO_EXIT: u64 = 1 << 3;
    const PIDFD_GET_INFO: rustix::ioctl::Opcode =
        rustix::ioctl::opcode::read_write::<Info>(0xFF, 11);
    let mut info = Info { mask: PIDFD_INFO_EXIT, ids: [0; 13], exit_code: 0 };
    // SAFETY: the request carries the size of `info`, which outlives the call and is valid with any bytes.
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), PIDFD_GET_INFO as _, &raw mut info) };
    (result == 0).then(|| (info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code))
}
