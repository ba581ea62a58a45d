//! Loading and launching the kernels that the library ships as PTX.

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::OnceLock,
};

use cudarc::driver::CudaContext;

use super::{Scope, StreamRef, api::*, sys::*};

pub(super) struct Code {
    /// It ends with a zero byte.
    ptx: &'static str,
    name: &'static CStr,
    kernel: OnceLock<usize>,
}

/// A kernel, as loaded into one context.
#[derive(Clone, Copy)]
pub(super) struct Function(usize);

impl Code {
    pub(super) const fn new(ptx: &'static str, name: &'static CStr) -> Code {
        assert!(ptx.as_bytes()[ptx.len() - 1] == 0);
        Code { ptx, name, kernel: OnceLock::new() }
    }

    /// The first call for a context waits for all work on its GPU. It fails on a driver before 12.0,
    /// which cannot keep a kernel apart from contexts.
    pub(super) fn load(&self, context: &CudaContext) -> Result<Function, Fault> {
        let _scope = Scope::relaxed(context)?;
        let kernel = self.kernel.get().map_or_else(|| self.compile(), |&kernel| Ok(kernel))?;
        let (kernel, mut function) = (*self.kernel.get_or_init(|| kernel), ptr::null_mut());
        // SAFETY: the kernel's library is never unloaded, and `function` outlives the call.
        unsafe { cuKernelGetFunction(&mut function, ptr::with_exposed_provenance_mut(kernel))? };
        Ok(Function(function.expose_provenance()))
    }

    /// Has the driver compile the PTX, once for the process. It keeps the result on disk for the next.
    fn compile(&self) -> Result<usize, Fault> {
        let (mut library, mut kernel, none) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the code and the name are static C strings, there are no options, and both outputs
        // outlive the calls.
        unsafe {
            cuLibraryLoadData(
                &mut library,
                self.ptx.as_ptr().cast(),
                none,
                none,
                0,
                none,
                none,
                0,
            )?;
            cuLibraryGetKernel(&mut kernel, library, self.name.as_ptr())?;
        }
        Ok(kernel.expose_provenance())
    }
}

impl Function {
    /// # Safety
    ///
    /// The stream is of the function's context, which is current. `arguments` point to the kernel's
    /// parameters, and the memory that those lead to is the kernel's to use until it has run.
    pub(super) unsafe fn launch(
        self,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
        stream: StreamRef<'_>,
    ) -> Result<(), Fault> {
        let (function, arguments) =
            (ptr::with_exposed_provenance_mut(self.0), arguments.as_mut_ptr());
        // SAFETY: the driver copies the parameters before it returns, and the caller answers for the rest.
        unsafe {
            cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.handle,
                arguments,
                ptr::null_mut(),
            )
        }
    }
}
