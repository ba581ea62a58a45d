//! Telling a producer that exited from one that was killed, when it was never dropped.
//!
//! `exit` runs a handler that says goodbye on every connection. `_exit` runs nothing, so the consumer
//! also asks the kernel how the process ended, which an older kernel forgets once the process is reaped.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{
            AtomicPtr,
            Ordering::{AcqRel, Acquire},
        },
    },
};

use rustix::{
    event::{self, PollFd, PollFlags, Timespec},
    process::{self, WaitId, WaitIdOptions},
};

use super::{channel::Channel, message::Request};
use crate::os::fork::Process;

/// How long a process whose socket has closed gets to end, and then to be reaped by a parent other than
/// the consumer. Each takes microseconds on an idle machine.
const SOON: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// The connections of one process. A forked child makes its own, since its parent's may be locked.
struct Open {
    process: Process,
    channels: Mutex<Vec<Weak<Channel>>>,
}

/// Null, or an `Open` that is never freed. Its store releases, so whoever loads it sees it whole.
static OPEN: AtomicPtr<Open> = AtomicPtr::new(std::ptr::null_mut());

/// This process's connections, or else the value of `OPEN` that is to be replaced.
fn channels() -> Result<MutexGuard<'static, Vec<Weak<Channel>>>, *mut Open> {
    let open = OPEN.load(Acquire);
    // SAFETY: the pointer is null, or points to an `Open` that is never freed or borrowed exclusively.
    let ours = unsafe { open.as_ref() }.filter(|open| !open.process.forked()).ok_or(open)?;
    Ok(ours.channels.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Has the process say goodbye on this channel, if that is still open when it exits.
pub(super) fn say_goodbye_at_exit(channel: &Arc<Channel>) {
    extern "C" fn say_goodbye() {
        if let Ok(channels) = channels() {
            for channel in channels.iter().filter_map(Weak::upgrade) {
                channel.send_at_once(Request::Goodbye {});
            }
        }
    }
    let mut channels = loop {
        let old = match channels() {
            Ok(channels) => break channels,
            Err(old) => old,
        };
        let open = Open { process: Process::current(), channels: Mutex::default() };
        let new = Box::into_raw(Box::new(open));
        match OPEN.compare_exchange(old, new, AcqRel, Acquire) {
            // SAFETY: no other thread has seen the box.
            Err(_) => drop(unsafe { Box::from_raw(new) }),
            // SAFETY: the handler does not unwind, and needs nothing that `exit` destroys.
            Ok(_) if old.is_null() => _ = unsafe { libc::atexit(say_goodbye) },
            // A forked child has inherited the handler.
            Ok(_) => {}
        }
    };
    channels.retain(|channel| channel.strong_count() > 0);
    channels.push(Arc::downgrade(channel));
}

/// Whether the kernel says that this process, whose socket has closed, exited by itself.
pub(super) fn has_exited(pidfd: BorrowedFd<'_>) -> bool {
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
