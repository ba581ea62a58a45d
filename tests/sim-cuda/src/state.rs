//! The whole driver's state, under one lock.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{Condvar, LazyLock, Mutex, MutexGuard},
};

use crate::{control::Control, memory::Memory, stream::Streams};

pub(crate) type Result<T = ()> = std::result::Result<T, u32>;
pub(crate) type Locked = MutexGuard<'static, Sim>;
/// An output parameter. References have the same ABI as the C pointers.
pub(crate) type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

pub(crate) const INVALID_VALUE: u32 = 1;
pub(crate) const OUT_OF_MEMORY: u32 = 2;
pub(crate) const INVALID_CONTEXT: u32 = 201;
pub(crate) const INVALID_HANDLE: u32 = 400;
pub(crate) const NOT_READY: u32 = 600;
pub(crate) const NOT_SUPPORTED: u32 = 801;
pub(crate) const DEVICES: usize = 2;

#[derive(Default)]
pub(crate) struct Sim {
    pub(crate) control: Control,
    pub(crate) memory: Memory,
    pub(crate) streams: Streams,
    /// How often each device's primary context is retained.
    pub(crate) retained: [u32; DEVICES],
    /// Whether the copy kernel has been loaded on each device.
    pub(crate) has_kernel: [bool; DEVICES],
    pub(crate) attributes: BTreeMap<u32, i32>,
}

#[derive(Default)]
pub(crate) struct Thread {
    /// The devices whose contexts are on this thread's stack.
    pub(crate) stack: [usize; 16],
    pub(crate) depth: usize,
    pub(crate) capture_mode: u32,
    /// The id of this thread's per-thread stream on each device, once used.
    pub(crate) streams: [u64; DEVICES],
}

thread_local! {
    /// It has no destructor, so it works while other thread-locals are being destroyed.
    pub(crate) static THREAD: RefCell<Thread> = RefCell::default();
}

static SIM: LazyLock<Mutex<Sim>> = LazyLock::new(Mutex::default);
pub(crate) static CHANGED: Condvar = Condvar::new();

pub(crate) fn lock() -> Locked {
    SIM.lock().unwrap()
}

pub(crate) fn wait_until(sim: Locked, done: impl Fn(&Sim) -> bool) -> Locked {
    CHANGED.wait_while(sim, |sim| !done(sim)).unwrap()
}

pub(crate) fn ensure(condition: bool, code: u32) -> Result {
    if condition { Ok(()) } else { Err(code) }
}

pub(crate) fn put<T>(out: Out<'_, T>, value: T) -> Result {
    out.write(value);
    Ok(())
}

impl Sim {
    /// The device of the thread's current context.
    pub(crate) fn current(&mut self) -> Result<usize> {
        let top = THREAD.with_borrow(|thread| thread.stack[..thread.depth].last().copied());
        let device = top.filter(|&device| self.retained[device] > 0).ok_or(INVALID_CONTEXT)?;
        self.control.touched[device] += 1;
        Ok(device)
    }

    /// Reports misuse that the real driver would let pass, or punish only sometimes.
    pub(crate) fn violation(&mut self, what: &str) {
        eprintln!("sim-cuda: {what}");
        self.control.violations += 1;
    }

    pub(crate) fn attribute(&self, attribute: u32) -> i32 {
        // Concurrent managed access, host addresses for registered memory, registering, virtual
        // memory, read-only registering, memory pools, and virtual memory on the host.
        let default = i32::from([89, 91, 99, 102, 113, 115, 141].contains(&attribute));
        self.attributes.get(&attribute).copied().unwrap_or(default)
    }
}
