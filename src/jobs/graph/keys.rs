//! The buffers that a graph owns, and the keys that name them.

#![forbid(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::{Range, RangeBounds},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytemuck::Pod;

use crate::base::error::{Error, Result};
use crate::cuda::flight;
use crate::jobs::paged::Layers;
use crate::pools::{device::DeviceLease, host::Lease};

/// Some bytes of one of a graph's buffers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Key {
    graph: u64,
    buffer: usize,
    start: usize,
    end: usize,
}

macro_rules! key {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name<T: Pod>(pub(super) Key, PhantomData<fn() -> T>);

        impl<T: Pod> $name<T> {
            /// A key to a range of these elements, if it is within them.
            pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
                let Range { start, end } = flight::resolve(range, self.len())?;
                let at = |element| self.0.start + element * size_of::<T>();
                Ok($name(Key { start: at(start), end: at(end), ..self.0 }, PhantomData))
            }

            pub(super) fn len(self) -> usize {
                (self.0.end - self.0.start).checked_div(size_of::<T>()).unwrap_or(0)
            }
        }
    };
}

key! {
    /// Names a host lease that has moved into a [`Capture`](crate::Capture), or a range of one.
    ///
    /// ```
    /// fn set_token(graph: &mut pinpool::Graph, input: pinpool::HostKey<u32>) -> pinpool::Result<()> {
    ///     graph.host_mut(input)?[0] = 42;
    ///     Ok(())
    /// }
    /// ```
    HostKey
}

key! {
    /// Names a device lease that has moved into a [`Capture`](crate::Capture), or a range of one.
    ///
    /// ```
    /// fn clear_head(capture: &pinpool::Capture, logits: pinpool::DeviceKey<f32>) -> pinpool::Result<()> {
    ///     capture.fill_bytes(logits.slice(..16)?, 0)
    /// }
    /// ```
    DeviceKey
}

pub(super) struct Buffers {
    /// Tells this graph's keys from those of others.
    id: u64,
    pub(super) host: Vec<Lease<u8>>,
    pub(super) device: Vec<DeviceLease<u8>>,
    pub(super) caches: Vec<Arc<Layers>>,
}

impl Default for Buffers {
    fn default() -> Buffers {
        static GRAPHS: AtomicU64 = AtomicU64::new(0);
        let id = GRAPHS.fetch_add(1, Relaxed);
        Buffers { id, host: Vec::new(), device: Vec::new(), caches: Vec::new() }
    }
}

impl Buffers {
    pub(super) fn add_host<T: Pod>(&mut self, lease: Lease<T>) -> Result<HostKey<T>> {
        let lease = lease.cast::<u8>()?;
        let key = Key { graph: self.id, buffer: self.host.len(), start: 0, end: lease.len() };
        self.host.push(lease);
        Ok(HostKey(key, PhantomData))
    }

    pub(super) fn add_device<T: Pod>(&mut self, lease: DeviceLease<T>) -> DeviceKey<T> {
        let lease = lease.into_bytes();
        let key = Key { graph: self.id, buffer: self.device.len(), start: 0, end: lease.len() };
        self.device.push(lease);
        DeviceKey(key, PhantomData)
    }

    /// The index of the key's buffer, and the bytes that it names there.
    pub(super) fn find(&self, key: Key) -> Result<(usize, Range<usize>)> {
        match key.graph == self.id {
            true => Ok((key.buffer, key.start..key.end)),
            false => Err(Error::invalid("the key is of another graph; use it with that one")),
        }
    }

    /// The address of the key's first element.
    pub(super) fn device_address<T: Pod>(&self, key: DeviceKey<T>) -> Result<u64> {
        self.find(key.0).map(|(buffer, bytes)| self.device[buffer].address() + bytes.start as u64)
    }
}
