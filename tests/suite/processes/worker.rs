//! Forked producers, and what a process has open.

use std::{
    fs,
    panic::{self, AssertUnwindSafe},
    path::PathBuf,
};

use pinpool::ipc::{Consumer, Producer};

use crate::support::*;

pub fn attach(address: &str) -> Result<Producer> {
    // SAFETY: the tests touch the shared memory only through their blocks and leases.
    unsafe { Producer::attach(address) }
}

pub fn consumer(limit: usize) -> Consumer {
    Consumer::unpinned(Pool::builder().limit(limit)).unwrap()
}

/// A forked child, which is killed if it is dropped.
pub struct Worker(libc::pid_t);

impl Worker {
    pub fn fork(work: impl FnOnce()) -> Worker {
        // SAFETY: the child runs only `work`, and leaves without running anything of the parent's.
        unsafe {
            match libc::fork() {
                -1 => panic!("cannot fork"),
                0 => {
                    libc::alarm(100);
                    libc::_exit(panic::catch_unwind(AssertUnwindSafe(work)).is_err().into())
                }
                pid => Worker(pid),
            }
        }
    }

    pub fn pid(&self) -> u32 {
        self.0 as u32
    }

    /// Waits for it to end, and returns its status as `waitpid` gives it.
    pub fn wait(mut self) -> i32 {
        self.reap()
    }

    pub fn kill(mut self) -> i32 {
        self.signal();
        self.reap()
    }

    /// Waits for it to end, and leaves it unreaped.
    pub fn wait_for_end(&self) {
        use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
        let child = WaitId::Pid(Pid::from_raw(self.0).unwrap());
        waitid(child, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    }

    fn signal(&self) {
        // SAFETY: the child has not been reaped, so the pid is still its own.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
    }

    fn reap(&mut self) -> i32 {
        let (pid, mut status) = (std::mem::take(&mut self.0), 0);
        // SAFETY: `status` outlives the call.
        assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
        status
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.0 != 0 {
            self.signal();
            self.reap();
        }
    }
}

pub fn sleep_until_killed() -> ! {
    loop {
        thread::park();
    }
}

/// The descriptors of this process whose targets' names start with one of these.
pub fn descriptors(kinds: &[&str]) -> Vec<PathBuf> {
    let is_kind = |path: &PathBuf| {
        fs::read_link(path)
            .is_ok_and(|target| kinds.iter().any(|kind| target.to_string_lossy().starts_with(kind)))
    };
    fs::read_dir("/proc/self/fd")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(is_kind)
        .collect()
}

/// How many descriptors of the kinds that sharing memory uses are open.
pub fn open_descriptors() -> usize {
    descriptors(&["/memfd:pinpool", "socket:", "anon_inode:"]).len()
}
