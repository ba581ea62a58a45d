//! The thread that grants memory in batch order, uploads, and delivers.
//!
//! It knows a batch by its *position*, which counts the batches that were begun before it. That is the
//! batch's own number until the consumer skips some.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use crossbeam::channel::{Receiver, Sender};
use cudarc::driver::CudaStream;

use super::{
    Batch,
    batch::{Filled, Memory},
    outbox::{Delivery, Outbox},
};
use crate::base::error::Result;
use crate::cuda::flight::InFlight;
use crate::pools::{
    device::{DeviceLease, DevicePool},
    host::{Lease, Pool},
};

pub(super) enum Message {
    /// A worker has laid out its batch.
    Wants {
        position: usize,
        bytes: usize,
        reply: Sender<Result<Lease<u8>>>,
    },
    /// A worker's function has returned, whether or not it asked for memory.
    Filled {
        position: usize,
        outcome: Result<Filled>,
    },
    /// Memory has come free, a copy has ended, or the consumer has begun to wait.
    Look,
    Stop,
}

/// One batch on its way. Its memory is granted on the host and then on the device, and its worker
/// fills it meanwhile.
#[derive(Default)]
struct Slot {
    /// Its length, once that is known.
    bytes: Option<usize>,
    reply: Option<Sender<Result<Lease<u8>>>>,
    filled: Option<Result<Filled>>,
    on_device: Option<Result<DeviceLease<u8>>>,
}

type Request<'a, L> = Pin<Box<dyn Future<Output = Result<L>> + 'a>>;

/// Whose turn it is for one pool's memory, and that batch's request if it has to wait.
struct Turn<'a, L> {
    position: usize,
    request: Option<(Request<'a, L>, Instant)>,
}

impl<'a, L> Turn<'a, L> {
    const FIRST: Self = Turn { position: 0, request: None };

    /// Asks for the memory, unless it has already. The turn passes on with the answer.
    fn poll<F: Future<Output = Result<L>> + 'a>(
        &mut self,
        ask: impl FnOnce() -> F,
        waker: &Waker,
    ) -> Option<Result<L>> {
        let (request, _) = self.request.get_or_insert_with(|| (Box::pin(ask()), Instant::now()));
        let Poll::Ready(lease) = request.as_mut().poll(&mut Context::from_waker(waker)) else {
            return None;
        };
        self.pass();
        Some(lease)
    }

    fn pass(&mut self) {
        (self.position, self.request) = (self.position + 1, None);
    }

    /// When this batch began to wait for memory, if it is the batch whose turn it is.
    fn waits_since(&self, position: usize) -> Option<Instant> {
        self.request.as_ref().filter(|_| self.position == position).map(|&(_, since)| since)
    }
}

pub(super) struct Settings {
    pub(super) pool: Pool,
    pub(super) device: Option<(DevicePool, Arc<CudaStream>)>,
    pub(super) in_order: bool,
    pub(super) timeout: Duration,
}

struct Dispatcher<'a> {
    settings: &'a Settings,
    outbox: &'a Outbox,
    waker: Waker,
    slots: BTreeMap<usize, Slot>,
    host: Turn<'a, Lease<u8>>,
    device: Turn<'a, DeviceLease<u8>>,
    /// With their positions, and oldest first, which is the order in which they end.
    uploads: VecDeque<(InFlight<Lease<u8>>, usize, Batch)>,
    /// Batches that wait only for earlier ones.
    finished: BTreeMap<usize, Result<Batch>>,
    delivered: usize,
}

struct Look(Sender<Message>);

impl Wake for Look {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(Message::Look);
    }
}

/// Serves until it is told to stop. Workers that wait for memory then get an error.
pub(super) fn run(
    settings: &Settings,
    outbox: &Outbox,
    inbox: (Sender<Message>, Receiver<Message>),
) {
    let mut dispatcher = Dispatcher {
        settings,
        outbox,
        waker: Waker::from(Arc::new(Look(inbox.0))),
        slots: BTreeMap::new(),
        host: Turn::FIRST,
        device: Turn::FIRST,
        uploads: VecDeque::new(),
        finished: BTreeMap::new(),
        delivered: 0,
    };
    loop {
        let first = match dispatcher.advance() {
            Some(deadline) => inbox.1.recv_deadline(deadline).ok(),
            None => inbox.1.recv().ok(),
        };
        for message in first.into_iter().chain(inbox.1.try_iter()) {
            match message {
                Message::Wants { position, bytes, reply } => {
                    let slot = dispatcher.slots.entry(position).or_default();
                    (slot.bytes, slot.reply) = (Some(bytes), Some(reply));
                }
                Message::Filled { position, outcome } => {
                    let slot = dispatcher.slots.entry(position).or_default();
                    // A batch that failed needs no device memory.
                    slot.bytes = Some(outcome.as_ref().map_or(0, |filled| filled.lease.len()));
                    slot.filled = Some(outcome);
                }
                Message::Look => {}
                Message::Stop => return,
            }
        }
    }
}

impl Dispatcher<'_> {
    /// Does all that can be done now, and says when to look again if nothing else happens.
    fn advance(&mut self) -> Option<Instant> {
        self.grant_host_memory();
        self.grant_device_memory();
        self.upload_filled();
        self.finish_uploads();
        while let Some(first) = self.finished.first_entry()
            && (*first.key() == self.delivered || !self.settings.in_order)
        {
            self.outbox.deliver(Delivery::Batch(*first.key(), first.remove()));
            self.delivered += 1;
        }
        self.watch_for_timeout()
    }

    fn grant_host_memory(&mut self) {
        let pool = &self.settings.pool;
        while let Some(Slot { bytes: Some(bytes), reply, .. }) =
            self.slots.get_mut(&self.host.position)
        {
            let Some(worker) = reply else {
                self.host.pass();
                continue;
            };
            let Some(lease) = self.host.poll(|| pool.lease_async(*bytes), &self.waker) else {
                return;
            };
            *bytes = lease.as_ref().map_or(0, |lease| lease.len());
            _ = worker.send(lease);
        }
    }

    fn grant_device_memory(&mut self) {
        let Some((device, stream)) = &self.settings.device else { return };
        while self.device.position < self.host.position
            && let Some(slot) = self.slots.get_mut(&self.device.position)
        {
            let bytes = slot.bytes.unwrap_or(0);
            if bytes == 0 {
                self.device.request = None;
            }
            slot.on_device = self.device.poll(|| device.lease_async(bytes, stream), &self.waker);
            if slot.on_device.is_none() {
                return;
            }
        }
    }

    fn upload_filled(&mut self) {
        let stream = self.settings.device.as_ref().map(|(_, stream)| stream);
        let granted = if stream.is_some() { self.device.position } else { self.host.position };
        for (position, slot) in self.slots.extract_if(..granted, |_, slot| slot.filled.is_some()) {
            let upload = slot.filled.expect("it was chosen for that").and_then(
                |Filled { index, lease, layout }| {
                    let (copy, memory) = match slot.on_device.transpose()?.zip(stream) {
                        Some((mut on_device, stream)) => {
                            let copy = lease.upload(&mut on_device, stream);
                            (
                                Some(copy.map_err(crate::base::error::Error::without_buffer)?),
                                Memory::Device(on_device),
                            )
                        }
                        None => (None, Memory::Host(lease)),
                    };
                    Ok((copy, Batch { index, layout, memory }))
                },
            );
            match upload {
                Ok((Some(copy), batch)) => self.uploads.push_back((copy, position, batch)),
                finished => _ = self.finished.insert(position, finished.map(|(_, batch)| batch)),
            }
        }
    }

    /// A batch is delivered only once its copy has ended, so the depth bounds host memory too, however
    /// far the consumer runs ahead of the GPU.
    fn finish_uploads(&mut self) {
        while let Some((copy, ..)) = self.uploads.front_mut()
            && let Poll::Ready(ended) = Pin::new(copy).poll(&mut Context::from_waker(&self.waker))
            && let Some((_, position, batch)) = self.uploads.pop_front()
        {
            self.finished.insert(position, ended.map(|_| batch));
        }
    }

    /// The clock runs only while the consumer has taken every batch before the one that lacks memory,
    /// and is waiting for that one. So a slow consumer, or a slow worker, causes no timeout.
    fn watch_for_timeout(&self) -> Option<Instant> {
        let Settings { pool, device, timeout, .. } = self.settings;
        let (on_host, on_device) =
            (self.host.waits_since(self.delivered), self.device.waits_since(self.delivered));
        let since = on_host.or(on_device)?.max(self.outbox.waiting_since()?);
        let deadline = since.checked_add(*timeout)?;
        if Instant::now() < deadline {
            return Some(deadline);
        }
        let bytes = self.slots.get(&self.delivered)?.bytes?;
        self.outbox.deliver(Delivery::Timeout(match device {
            Some((device, _)) if on_device.is_some() => device.time_out(bytes, *timeout),
            _ => pool.time_out(bytes, *timeout),
        }));
        None
    }
}
