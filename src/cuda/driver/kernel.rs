//! The copy kernel: loading it, and launching it on a table of moves.

use std::ffi::c_void;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaContext;

use super::{
    Fault, Scope, StreamRef,
    code::{Code, Function},
    copy::Direction,
};

/// Where the moves of one launch lead.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    Link(Direction),
    Device,
}

impl Reach {
    /// The blocks, and the threads of each. Four large ones fill a PCIe 5 link, and more only take from
    /// other work. On the device, many small ones fit in beside that work and are soon gone.
    fn shape(self) -> (u32, u32) {
        if self == Reach::Device { (128, 256) } else { (4, 1024) }
    }

    /// Into how many moves a launch's bytes are cut at least. Each warp makes one at a time.
    pub(crate) fn shares(self) -> usize {
        let (blocks, threads) = self.shape();
        (blocks * threads / 32) as usize * if self == Reach::Device { 1 } else { 2 }
    }
}

/// How many words a warp loads before it stores any.
pub(crate) const WORDS_AT_ONCE: usize = 4 * 32;

/// One entry of the kernel's table, as `Move` in `copy_ranges.cu`. Both addresses are the device's.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
pub(crate) struct Move {
    to: u64,
    from: u64,
    bytes: u32,
    unused: [u32; 3],
}

// SAFETY: the fields are integers, and fill the struct with no padding.
unsafe impl Zeroable for Move {}
// SAFETY: as above.
unsafe impl Pod for Move {}

impl Move {
    #[inline]
    pub(crate) fn new(to: u64, from: u64, bytes: u32) -> Move {
        Move { to, from, bytes, unused: [0; 3] }
    }
}

/// The kernel, as loaded into one context.
#[derive(Clone, Copy)]
pub(crate) struct CopyKernel {
    function: Function,
    context: usize,
}

impl CopyKernel {
    /// The first call for a context waits for all work on its GPU, so pools make that call when they
    /// are built. It fails on a driver before 12.0, which cannot keep a kernel apart from contexts.
    pub(crate) fn load(context: &CudaContext) -> Result<CopyKernel, Fault> {
        static CODE: Code =
            Code::new(concat!(include_str!("copy_ranges.ptx"), "\0"), c"copy_ranges");
        Ok(CopyKernel { function: CODE.load(context)?, context: context.cu_ctx().addr() })
    }

    /// The same kernel for `context`. That takes no driver call if it is this one's own.
    pub(crate) fn in_context(self, context: &CudaContext) -> Result<CopyKernel, Fault> {
        if self.context == context.cu_ctx().addr() { Ok(self) } else { CopyKernel::load(context) }
    }

    /// # Safety
    ///
    /// The stream is of the kernel's context. It can read `count` moves at `table`, and no two of
    /// them write the same byte. The table and all that it names stay valid, and free of
    /// conflicting use, until the kernel has run.
    pub(crate) unsafe fn launch(
        self,
        reach: Reach,
        mut table: u64,
        mut count: u32,
        stream: StreamRef<'_>,
        _: &Scope<'_>,
    ) -> Result<(), Fault> {
        let mut to_host = u32::from(reach == Reach::Link(Direction::Down));
        let (blocks, threads) = reach.shape();
        let mut arguments: [*mut c_void; 3] =
            [(&raw mut table).cast(), (&raw mut count).cast(), (&raw mut to_host).cast()];
        // SAFETY: these are the kernel's three parameters, and the caller keeps the memory that they lead to.
        unsafe { self.function.launch(blocks, threads, &mut arguments, stream) }
    }
}
