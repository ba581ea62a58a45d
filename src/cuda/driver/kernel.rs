//! The copy kernel: loading it, and launching it on a table of moves.

use std::{ffi::c_void, ptr, sync::OnceLock};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaContext;

use super::{Scope, StreamRef, api::*, copy::Direction, sys::*};

const PTX: &str = concat!(include_str!("copy_ranges.ptx"), "\0");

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
    function: usize,
    context: usize,
}

impl CopyKernel {
    /// The first call for a context waits for all work on its GPU, so pools make that call when they
    /// are built. It fails on a driver before 12.0, which cannot keep a kernel apart from contexts.
    pub(crate) fn load(context: &CudaContext) -> Result<CopyKernel, Fault> {
        static KERNEL: OnceLock<usize> = OnceLock::new();
        let _scope = Scope::relaxed(context)?;
        let kernel = KERNEL.get().map_or_else(compile, |&kernel| Ok(kernel))?;
        let kernel = *KERNEL.get_or_init(|| kernel);
        let mut function = ptr::null_mut();
        // SAFETY: the kernel's library is never unloaded, and `function` outlives the call.
        unsafe { cuKernelGetFunction(&mut function, ptr::with_exposed_provenance_mut(kernel))? };
        Ok(CopyKernel { function: function.expose_provenance(), context: context.cu_ctx().addr() })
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
        let (arguments, stream) = (arguments.as_mut_ptr(), stream.handle);
        // SAFETY: these are the kernel's three parameters, which the driver copies before it returns.
        // The caller keeps the memory that they lead to.
        unsafe {
            cuLaunchKernel(
                ptr::with_exposed_provenance_mut(self.function),
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments,
                ptr::null_mut(),
            )
        }
    }
}

/// Has the driver compile the PTX, once for the process. It keeps the result on disk for the next.
fn compile() -> Result<usize, Fault> {
    let (mut library, mut kernel, none) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the code and the name are static C strings, there are no options, and both outputs
    // outlive the calls.
    unsafe {
        cuLibraryLoadData(&mut library, PTX.as_ptr().cast(), none, none, 0, none, none, 0)?;
        cuLibraryGetKernel(&mut kernel, library, c"copy_ranges".as_ptr())?;
    }
    Ok(kernel.expose_provenance())
}
