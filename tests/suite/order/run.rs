//! Running a program on the driver, with no wait that the program does not have.

use std::{env, fs::File, io::Write, mem, ops::Range};

use super::program::*;
use crate::support::*;

/// Long enough for the work that is not behind a gate to run.
const PAUSE: Duration = Duration::from_micros(700);
/// The device pool holds only as many leases as a program may have, so it soon reuses their bytes.
const LEASE: usize = 512 * KIB;

enum Buffer {
    Slice(CudaSlice<u8>),
    Lease(DeviceLease<u8>),
}

/// Evaluates `$body` with `$view` as a view of a range of any kind of buffer.
macro_rules! view {
    ($buffer:expr, $slice:ident($range:expr), |$view:pat_param| $body:expr) => {
        match $buffer {
            Buffer::Slice(slice) => {
                let $view = slice.$slice($range);
                $body
            }
            Buffer::Lease(lease) => {
                let $view = lease.$slice($range).unwrap();
                $body
            }
        }
    };
}

enum Reading {
    Flying(InFlight<Lease<u8>>),
    Ended(Vec<u8>),
}

/// What all programs share.
pub struct Rig {
    pool: Pool,
    device: DevicePool,
    /// Holds `LEN` of each byte value, in order.
    file: File,
    /// With cudarc 0.19.9, its own calls on a device lease wait for an untracked stream.
    /// `SUITE_CUDARC` names the version, where it is not the locked one.
    guards_may_block: bool,
    /// Keeps the driver's own pool from giving its memory back between programs.
    _anchor: CudaSlice<u8>,
}

struct Run<'a> {
    /// First, so that a panic opens them before anything waits.
    gates: Vec<Gate>,
    rig: &'a Rig,
    objects: Vec<Arc<CudaContext>>,
    streams: [Option<Arc<CudaStream>>; STREAMS],
    buffers: [Option<Buffer>; BUFFERS],
    reads: Vec<Reading>,
}

impl Rig {
    pub fn new() -> Rig {
        let ((pool, stream), limit) = (setup(8 * MIB), BUFFERS * LEASE);
        let device =
            DevicePool::builder().limit(limit).reserve(limit).build(stream.context()).unwrap();
        let mut file = tempfile::tempfile().unwrap();
        (0..=u8::MAX).for_each(|byte| file.write_all(&[byte; LEN]).unwrap());
        let guards_may_block = env::var("SUITE_CUDARC").is_ok_and(|version| version == "0.19.9");
        Rig { pool, device, file, guards_may_block, _anchor: zeros(&stream, 1) }
    }

    /// Gives the bytes of each read.
    pub fn run<'a>(
        &self,
        objects: &[Object],
        steps: impl Iterator<Item = &'a Step>,
    ) -> Vec<Vec<u8>> {
        let open = |&mode| if mode == Object::Untracked { untracked_context() } else { context() };
        let opened: Vec<_> = objects.iter().map(open).collect();
        let steady = opened.iter().zip(objects).filter(|(_, mode)| **mode == Object::Steady);
        let _kept: Vec<_> = steady.map(|(object, _)| object.new_stream().unwrap()).collect();
        let (streams, buffers) = Default::default();
        let mut run = Run {
            gates: Vec::new(),
            rig: self,
            objects: opened,
            streams,
            buffers,
            reads: Vec::new(),
        };
        steps.for_each(|step| run.step(step.clone()));
        run.buffers = Default::default();
        open_all(mem::take(&mut run.gates));
        run.objects[0].synchronize().unwrap();
        run.objects.iter().for_each(|object| object.check_err().unwrap());
        let bytes = |read| match read {
            Reading::Flying(copy) => copy.wait().unwrap().to_vec(),
            Reading::Ended(bytes) => bytes,
        };
        run.reads.into_iter().map(bytes).collect()
    }
}

/// Opens the newest first, which is the order most likely to let later work overtake.
pub fn open_all(gates: Vec<Gate>) {
    for gate in gates.into_iter().rev() {
        thread::sleep(PAUSE);
        gate.open();
    }
}

/// Makes a call that waits for the GPU, while another thread opens the gates.
pub fn blocking<R>(gates: &mut Vec<Gate>, call: impl FnOnce() -> R) -> R {
    let gates = mem::take(gates);
    thread::scope(|scope| {
        scope.spawn(|| open_all(gates));
        call()
    })
}

/// A buffer of `len` as two ranges, the later one first.
fn halves(len: usize) -> [CopyRange; 2] {
    [len / 2..len, 0..len / 2].map(|host| CopyRange { offset: host.start, host, buffer: 0 })
}

impl Run<'_> {
    fn stream(&self, index: usize) -> Arc<CudaStream> {
        self.streams[index].clone().unwrap()
    }

    fn step(&mut self, step: Step) {
        let by_cudarc = matches!(
            step,
            Step::Write { call: Call::Cudarc, .. } | Step::Copy { by_cudarc: true, .. }
        );
        if by_cudarc && self.rig.guards_may_block {
            let mut gates = mem::take(&mut self.gates);
            return blocking(&mut gates, || self.carry_out(step));
        }
        self.carry_out(step);
    }

    fn carry_out(&mut self, step: Step) {
        match step {
            Step::Stream { stream, object, kind } => {
                let object = &self.objects[object];
                self.streams[stream] = Some(match kind {
                    StreamKind::Legacy => object.default_stream(),
                    StreamKind::PerThread => object.per_thread_stream(),
                    // The stream that starts an object's tracking waits for the whole GPU.
                    StreamKind::Created
                        if object.is_event_tracking() && !object.is_in_multi_stream_mode() =>
                    {
                        blocking(&mut self.gates, || object.new_stream().unwrap())
                    }
                    StreamKind::Created => object.new_stream().unwrap(),
                });
            }
            Step::Shut { stream } => self.gates.push(Gate::shut(&self.stream(stream))),
            Step::Open { .. } if self.gates.is_empty() => {}
            Step::Open { gate } => {
                thread::sleep(PAUSE);
                self.gates.remove(gate % self.gates.len()).open();
            }
            Step::Create { buffer, kind, stream, byte } => {
                self.buffers[buffer] = Some(self.create(kind, &self.stream(stream), byte));
            }
            Step::Drop { buffer } => self.buffers[buffer] = None,
            Step::Write { buffer, stream, call, range, byte } => {
                self.write(buffer, &self.stream(stream), call, range, byte).unwrap();
            }
            Step::Read { buffer, stream, call } => {
                let read = self.read(buffer, &self.stream(stream), call).unwrap();
                self.reads.push(read);
            }
            Step::Copy { from, to, stream, by_cudarc } => {
                let stream = self.stream(stream);
                let [Some(from), Some(to)] = self.buffers.get_disjoint_mut([from, to]).unwrap()
                else {
                    unreachable!("both exist")
                };
                view!(&*from, slice(..LEN), |src| match to {
                    Buffer::Lease(lease) if !by_cudarc => lease.copy_from(&src, &stream).unwrap(),
                    _ => view!(to, slice_mut(..LEN), |mut dst| stream
                        .memcpy_dtod(&src, &mut dst)
                        .unwrap()),
                });
            }
        }
    }

    fn create(&self, kind: BufferKind, stream: &Arc<CudaStream>, byte: u8) -> Buffer {
        match kind {
            BufferKind::Slice => Buffer::Slice(stream.alloc_zeros(LEN).unwrap()),
            BufferKind::HandedOver(first) => {
                let pending =
                    filled(&self.rig.pool, byte, LEN).upload_to_slice(&self.stream(first));
                Buffer::Slice(pending.unwrap().into_slice(stream).unwrap())
            }
            BufferKind::Lease => {
                let mut lease = self.rig.device.lease(LEASE, stream).unwrap();
                lease.slice_mut(..LEN).unwrap().fill_bytes(byte, stream).unwrap();
                Buffer::Lease(lease)
            }
        }
    }

    fn write(
        &mut self,
        buffer: usize,
        stream: &Arc<CudaStream>,
        call: Call,
        range: Range<usize>,
        byte: u8,
    ) -> Result<()> {
        let (Rig { pool, file, .. }, gates, len) = (self.rig, &mut self.gates, range.len());
        let (buffer, host) = (self.buffers[buffer].as_mut().unwrap(), filled(pool, byte, len));
        if let (Call::Fill, Buffer::Lease(lease)) = (call, &mut *buffer) {
            return lease.slice_mut(range)?.fill_bytes(byte, stream);
        }
        let start = u64::from(byte) * LEN as u64;
        view!(buffer, slice_mut(range), |mut dst| match call {
            Call::Plain => host.upload(&mut dst, stream).map(drop),
            Call::Ranges => host.upload_ranges(&halves(len), [&mut dst], stream).map(drop),
            Call::Pitched =>
                host.upload_pitched(Pitched::new(len / 2, 2), &mut dst, stream).map(drop),
            Call::Staged =>
                blocking(gates, || pool.upload_slice(&vec![byte; len], &mut dst, stream)),
            Call::File => blocking(gates, || pool.upload_file(
                file,
                start..start + len as u64,
                &mut dst,
                stream
            )),
            Call::Cudarc => Ok(stream.memset_zeros(&mut dst)?),
            Call::Fill => unreachable!("only a lease is filled"),
        })
    }

    fn read(&mut self, buffer: usize, stream: &Arc<CudaStream>, call: Call) -> Result<Reading> {
        let (pool, mut bytes) = (&self.rig.pool, vec![0; LEN]);
        let host = filled(pool, u8::MAX, LEN);
        view!(self.buffers[buffer].as_ref().unwrap(), slice(..LEN), |src| match call {
            Call::Plain => host.download(&src, stream).map(Reading::Flying),
            Call::Ranges => host.download_ranges(&halves(LEN), [&src], stream).map(Reading::Flying),
            Call::Pitched =>
                host.download_pitched(Pitched::new(LEN / 2, 2), &src, stream).map(Reading::Flying),
            Call::Staged => blocking(&mut self.gates, || pool
                .download_slice(&src, &mut bytes, stream))
            .map(|()| Reading::Ended(bytes)),
            Call::File | Call::Fill | Call::Cudarc => unreachable!("these only write"),
        })
    }
}
