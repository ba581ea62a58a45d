//! A finished batch, and the layout that it carries.

use std::{
    any::{self, TypeId},
    borrow::Cow,
    fmt,
    ops::Range,
};

use bytemuck::Pod;
use cudarc::driver::DeviceSlice;

use crate::base::error::{Error, Result};
use crate::pools::{
    device::{DeviceLease, DeviceView, DeviceViewMut},
    host::Lease,
};

/// The named parts of one batch, in order of their place in it.
#[derive(Default)]
pub(super) struct Layout(pub(super) Vec<Entry>);

pub(super) struct Entry {
    pub(super) name: Cow<'static, str>,
    pub(super) element: TypeId,
    pub(super) element_name: &'static str,
    pub(super) bytes: Range<usize>,
}

impl Layout {
    /// The position of the part with this name, which must be of `T`.
    pub(super) fn find<T: Pod>(&self, name: &str) -> Result<usize> {
        let Some(position) = self.0.iter().position(|entry| entry.name == name) else {
            return Err(Error::invalid(format!("the batch has no part {name:?}, only {self:?}")));
        };
        let (is, asked) = (self.0[position].element_name, any::type_name::<T>());
        match self.0[position].element == TypeId::of::<T>() {
            true => Ok(position),
            false => Err(Error::invalid(format!("the part {name:?} is of `{is}`, not `{asked}`"))),
        }
    }

    fn bytes<T: Pod>(&self, name: &str) -> Result<Range<usize>> {
        Ok(self.0[self.find::<T>(name)?].bytes.clone())
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|entry| &entry.name)).finish()
    }
}

/// A batch whose function has returned.
pub(super) struct Filled {
    pub(super) index: usize,
    pub(super) lease: Lease<u8>,
    pub(super) layout: Layout,
}

impl Filled {
    pub(super) fn empty(index: usize) -> Filled {
        Filled { index, lease: Lease::empty(), layout: Layout::default() }
    }

    /// Zeroes all that the function never had: the parts that it did not take, and the gaps.
    pub(super) fn new(
        index: usize,
        mut lease: Lease<u8>,
        layout: Layout,
        taken: &[bool],
    ) -> Filled {
        let mut done = 0;
        for (Entry { bytes, .. }, _) in layout.0.iter().zip(taken).filter(|(_, taken)| **taken) {
            lease[done..bytes.start].fill(0);
            done = bytes.end;
        }
        lease[done..].fill(0);
        Filled { index, lease, layout }
    }
}

pub(super) enum Memory {
    Host(Lease<u8>),
    Device(DeviceLease<u8>),
}

/// One batch from a [`Loader`](crate::Loader): named tensors in one lease, which goes back when this drops.
///
/// It knows its own layout, so a wrong name or type is [`Error::Invalid`]. Any stream may use a
/// device batch at once.
///
/// ```
/// # fn f(batch: pinpool::Batch) -> pinpool::Result<()> {
/// if batch.is_on_device() {
///     let labels = batch.device::<i64>("labels")?; // for a kernel, or for cuBLAS
/// } else {
///     let labels: &[i64] = batch.host("labels")?;
/// }
/// # Ok(()) }
/// ```
pub struct Batch {
    pub(super) index: usize,
    pub(super) layout: Layout,
    pub(super) memory: Memory,
}

impl Batch {
    /// The number that the batch was filled for.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Whether the batch was uploaded. Those of an unpinned pool stay on the host.
    pub fn is_on_device(&self) -> bool {
        matches!(self.memory, Memory::Device(_))
    }

    /// A part of a device batch.
    pub fn device<T: Pod>(&self, name: &str) -> Result<DeviceView<'_, T>> {
        let Memory::Device(lease) = &self.memory else { return Err(on_host()) };
        lease.slice(self.layout.bytes::<T>(name)?)?.cast()
    }

    /// As [`device`](Self::device), for writing.
    pub fn device_mut<T: Pod>(&mut self, name: &str) -> Result<DeviceViewMut<'_, T>> {
        let Memory::Device(lease) = &mut self.memory else { return Err(on_host()) };
        lease.slice_mut(self.layout.bytes::<T>(name)?)?.cast()
    }

    /// A part of a host batch.
    pub fn host<T: Pod>(&self, name: &str) -> Result<&[T]> {
        let Memory::Host(lease) = &self.memory else {
            return Err(Error::invalid("the batch is on the device; call `device` or `to_vec`"));
        };
        match &lease[self.layout.bytes::<T>(name)?] {
            [] => Ok(&[]),
            bytes => Ok(bytemuck::cast_slice(bytes)),
        }
    }

    /// A copy of a part, wherever the batch is. It blocks until the copy has ended.
    pub fn to_vec<T: Pod>(&self, name: &str) -> Result<Vec<T>> {
        match &self.memory {
            Memory::Host(_) => self.host(name).map(<[T]>::to_vec),
            Memory::Device(lease) => self.device(name)?.to_vec(lease.stream()),
        }
    }
}

fn on_host() -> Error {
    Error::invalid("the batch is on the host, since its pool is unpinned; call `host` or `to_vec`")
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Batch");
        f.field("index", &self.index).field("parts", &self.layout).finish_non_exhaustive()
    }
}
