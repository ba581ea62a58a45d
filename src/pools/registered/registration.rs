//! One registered range, and the list of them all.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use crate::base::{
    error::{Error, Result, Returned},
    os,
};
use crate::cuda::driver::{self, Fault, RestoreContextOnDrop, memory};
use crate::heap::source::Source;
use crate::pools::host::TablePool;

bitflags::bitflags! {
    /// How memory is [`Registered`](crate::Registered). These are `CU_MEMHOSTREGISTER_*`.
    ///
    /// ```
    /// use pinpool::RegisterFlags;
    ///
    /// let flags = RegisterFlags::PORTABLE | RegisterFlags::DEVICE_MAP;
    /// ```
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct RegisterFlags: u32 {
        /// Every context counts the memory as pinned, not only the one given.
        const PORTABLE = 1;
        /// Kernels can address the memory.
        const DEVICE_MAP = 2;
        /// The memory is another device's, mapped from its PCI Express resource.
        const IO_MEMORY = 4;
        /// The GPU only reads the memory. The `read_only` constructors add this.
        const READ_ONLY = 8;
    }
}

/// The start and end of every range registered here, so that an overlap can be named.
static RANGES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

pub(super) struct Registration {
    pub(super) range: Range<usize>,
    pub(super) flags: RegisterFlags,
    pub(super) device_address: Option<u64>,
    /// `None` if copies may not use the kernel.
    pub(super) tables: Option<Box<TablePool>>,
    /// False for an empty range, and after `undo`.
    active: bool,
    context: RestoreContextOnDrop<CudaContext>,
}

impl Registration {
    /// # Safety
    ///
    /// The range stays mapped until [`Self::undo`] succeeds, or if this fails and the error
    /// [covers](Self::covers) it.
    pub(super) unsafe fn new(
        context: &Arc<CudaContext>,
        range: Range<usize>,
        flags: RegisterFlags,
    ) -> Result<Registration> {
        driver::check_process()?;
        let (start, len, context) = (range.start, range.len(), RestoreContextOnDrop::new(context));
        let mut this = Registration {
            range,
            flags,
            device_address: None,
            tables: None,
            active: false,
            context,
        };
        if len == 0 {
            return Ok(this);
        }
        if os::memory::is_private_file_mapping(&this.range) {
            return Err(Error::unsupported(
                "the driver can hang on a read-only private mapping of a file; map it shared, or \
                 stage it with `Pool::upload_file` or `Pool::upload_slice`",
            ));
        }
        this.list()?;
        // SAFETY: the caller keeps the range mapped until this is unregistered.
        if let Err(fault) = unsafe { memory::register(&this.context, start, len, flags.bits()) } {
            RANGES.lock().remove(&start);
            return Err(this.explain(fault));
        }
        this.active = true;
        if flags.contains(RegisterFlags::DEVICE_MAP) {
            match memory::device_address(&this.context, start) {
                Ok(address) => this.device_address = Some(address),
                // SAFETY: nothing has used the registration.
                Err(fault) => return Err(unsafe { this.undo() }.err().unwrap_or(fault.into())),
            }
        }
        Ok(this)
    }

    pub(super) fn allow_kernel(&mut self, allowed: bool) {
        let new = || TablePool::new(&self.context, Source::AllocHost).map(Box::new);
        self.tables = if allowed { self.tables.take().or_else(new) } else { None };
    }

    /// Where kernels of the context see the first byte, if they can use it as ordinary pinned memory.
    pub(super) fn address_in(&self, context: &CudaContext) -> Option<u64> {
        let is_pinned_there = self.flags.contains(RegisterFlags::PORTABLE)
            || self.context.cu_ctx() == context.cu_ctx();
        let is_usable = is_pinned_there && !self.flags.contains(RegisterFlags::IO_MEMORY);
        is_usable.then(|| memory::device_address(context, self.range.start).ok())?
    }

    /// Whether `new` failed with this error and could not even undo its registration at `start`.
    pub(super) fn covers(start: usize, error: &Error) -> bool {
        matches!(error, Error::Driver { .. }) && RANGES.lock().contains_key(&start)
    }

    /// # Safety
    ///
    /// No queued work uses the range.
    pub(super) unsafe fn undo(&mut self) -> Result<()> {
        if self.active {
            driver::check_process()?;
            // SAFETY: the range was registered by `new`, and the caller has waited for all work on it.
            unsafe { memory::unregister(&self.context, self.range.start)? };
            RANGES.lock().remove(&self.range.start);
            self.active = false;
        }
        Ok(())
    }

    fn list(&self) -> Result<()> {
        let mut ranges = RANGES.lock();
        match ranges.range(..self.range.end).next_back() {
            Some((&start, &end)) if end > self.range.start => Err(self.overlap(Some(start..end))),
            _ => {
                ranges.insert(self.range.start, self.range.end);
                Ok(())
            }
        }
    }

    fn overlap(&self, existing: Option<Range<usize>>) -> Error {
        Error::Overlap { requested: self.range.clone(), existing, buffer: Returned::NONE }
    }

    fn explain(&self, fault: Fault) -> Error {
        match fault.code {
            Fault::ALREADY_REGISTERED => self.overlap(None),
            Fault::OUT_OF_MEMORY => fault.allocating("pinning host memory", self.range.len()),
            Fault::INVALID_VALUE
            | Fault::OPERATING_SYSTEM
            | Fault::NOT_PERMITTED
            | Fault::NOT_SUPPORTED => Error::unsupported(format!(
                "{fault}: {:#x?} cannot be registered with {:?}; unless it is pinned already, \
                     stage it with `Pool::upload_slice` or `Pool::upload_file`",
                self.range, self.flags
            )),
            _ => fault.into(),
        }
    }
}
