//! A worker's side of a batch: laying it out, and filling it.

use std::{
    any::{self, Any, TypeId},
    borrow::Cow,
    fmt,
    panic::{self, AssertUnwindSafe},
};

use bytemuck::Pod;
use crossbeam::channel::{self, Sender};

use super::{
    batch::{Entry, Filled, Layout},
    dispatcher::Message,
    schedule::Job,
};
use crate::base::error::{Error, Result};
use crate::cuda::flight::WorkResult;
use crate::jobs::packing::Packer;
use crate::pools::host::Lease;

/// A batch that has no memory yet. A [`Loader`](crate::Loader)'s function names its parts, and
/// then leases them all as one block.
///
/// ```
/// fn fill(index: usize, draft: pinpool::Draft<'_>) -> pinpool::WorkResult {
///     let mut parts = draft.part::<u32>("tokens", 10 + index).part::<f32>("weight", 1).lease()?;
///     parts.take::<u32>("tokens")?.fill(7);
///     parts.take::<f32>("weight")?[0] = 0.5;
///     Ok(())
/// }
/// ```
#[must_use = "a batch is empty unless it is leased"]
pub struct Draft<'a> {
    job: Job,
    packer: Packer<'static>,
    layout: Layout,
    dispatcher: &'a Sender<Message>,
    /// Where the worker finds the batch afterwards.
    leased: &'a mut Option<(Lease<u8>, Layout)>,
    /// Whether each part has been taken. It lives with the worker, so that untaken parts are zeroed
    /// even if the function forgets its `Parts`.
    taken: &'a mut Vec<bool>,
}

/// The parts of a batch that is being filled, from [`Draft::lease`]. All can be written at once.
/// A part that is never taken is zeros in the batch.
///
/// ```
/// # fn f(mut parts: pinpool::Parts<'_>) -> pinpool::Result<()> {
/// let (images, labels) = (parts.take::<f32>("images")?, parts.take::<i64>("labels")?);
/// for (image, label) in images.chunks_mut(784).zip(labels) {
///     image.fill(0.5);
///     *label = 3;
/// }
/// # Ok(()) }
/// ```
pub struct Parts<'a> {
    layout: &'a Layout,
    untaken: Vec<Option<&'a mut [u8]>>,
    taken: &'a mut [bool],
}

impl<'a> Draft<'a> {
    /// Adds a part of `len` elements. It starts at a multiple of 256 bytes on the device.
    pub fn part<T: Pod>(mut self, name: impl Into<Cow<'static, str>>, len: usize) -> Draft<'a> {
        const {
            let is_ordinary = size_of::<T>() > 0 && align_of::<T>() <= crate::pools::device::ALIGN;
            assert!(is_ordinary, "an element has one byte or more, and is aligned to 256 at most");
        }
        let (element, element_name) = (TypeId::of::<T>(), any::type_name::<T>());
        let bytes = self.packer.reserve::<T>(len).bytes();
        self.layout.0.push(Entry { name: name.into(), element, element_name, bytes });
        self
    }

    /// Leases the batch. It waits until every earlier batch has been leased, and then for room, so
    /// call it as early as the lengths are known.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`] if the host pool can never hold the batch. [`Error::Invalid`] if two
    /// parts have one name, or if the loader has been dropped.
    pub fn lease(self) -> Result<Parts<'a>> {
        let Draft { job: Job { position, index }, packer, layout, dispatcher, leased, taken } =
            self;
        let mut names = Vec::from_iter(layout.0.iter().map(|entry| &entry.name));
        names.sort_unstable();
        if let Some([name, _]) = names.array_windows().find(|[first, second]| first == second) {
            return Err(Error::invalid(format!("batch {index} has two parts named {name:?}")));
        }
        let (reply, granted) = channel::bounded(1);
        _ = dispatcher.send(Message::Wants { position, bytes: packer.len(), reply });
        let lease = granted.recv().map_err(|_| Error::invalid("the loader has been dropped"))??;

        let (lease, layout) = leased.insert((lease, layout));
        let (mut rest, mut done) = (&mut lease[..], 0);
        let split_off = |Entry { bytes, .. }: &Entry| {
            let with_gap = rest.split_off_mut(..bytes.end - done)?;
            Some(&mut with_gap[bytes.start - std::mem::replace(&mut done, bytes.end)..])
        };
        taken.resize(layout.0.len(), false);
        Ok(Parts { untaken: layout.0.iter().map(split_off).collect(), layout, taken })
    }
}

impl<'a> Parts<'a> {
    /// Takes out the part with this name. It is not cleared, so write all of it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is none, if it is not of `T`, or if it has been taken already.
    pub fn take<T: Pod>(&mut self, name: &str) -> Result<&'a mut [T]> {
        let part = self.layout.find::<T>(name)?;
        self.taken[part] = true;
        match self.untaken[part].take() {
            Some([]) => Ok(&mut []),
            Some(bytes) => Ok(bytemuck::cast_slice_mut(bytes)),
            None => Err(Error::invalid(format!("the part {name:?} has been taken already"))),
        }
    }
}

/// Runs the user's function for one batch. A batch that it does not lease has no parts.
pub(super) fn fill(
    job: Job,
    function: &impl Fn(usize, Draft<'_>) -> WorkResult,
    dispatcher: &Sender<Message>,
) -> Result<Filled> {
    let (index, packer, layout) = (job.index, Packer::new(), Layout::default());
    let (mut leased, mut taken) = (None, Vec::new());
    let draft = Draft { job, packer, layout, dispatcher, leased: &mut leased, taken: &mut taken };
    // The batch that a panic leaves half written is thrown away.
    match panic::catch_unwind(AssertUnwindSafe(|| function(index, draft))) {
        Ok(Ok(())) => Ok(match leased {
            Some((lease, layout)) => Filled::new(index, lease, layout, &taken),
            None => Filled::empty(index),
        }),
        Ok(Err(cause)) => {
            Err(cause.downcast().map_or_else(|cause| Error::Batch { index, cause }, |own| *own))
        }
        Err(panic) => Err(Error::Batch { index, cause: describe(&*panic).into() }),
    }
}

fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
    format!("its function panicked: {}", text.unwrap_or("there is no message"))
}

impl fmt::Debug for Draft<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Draft");
        f.field("index", &self.job.index).field("parts", &self.layout).finish_non_exhaustive()
    }
}

impl fmt::Debug for Parts<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Parts").field(self.layout).finish()
    }
}
