//! Random programs whose order is promised.
//!
//! That is every use of a device lease, and every call of the pool's on a slice. cudarc's own calls
//! on a slice are kept to those that cudarc orders by itself.

use fastrand::Rng;

use super::program::*;

const STEPS: usize = 50;

#[derive(Clone, Copy, PartialEq)]
struct Stream {
    object: usize,
    /// The step that made it, which tells it from other streams that have had its index.
    made: usize,
}

#[derive(Clone, Copy)]
enum Buffer {
    Lease,
    Slice(Slice),
}

/// A slice's own stream, and its reads since the last write.
#[derive(Clone, Copy)]
struct Slice {
    owner: Stream,
    pool_read: bool,
    cudarc_read: Option<Stream>,
    /// Whether a read by cudarc has overwritten the mark of one by the pool.
    hidden: bool,
}

impl Slice {
    fn unread(owner: Stream) -> Slice {
        Slice { owner, pool_read: false, cudarc_read: None, hidden: false }
    }
}

struct Generator {
    rng: Rng,
    program: Program,
    streams: Vec<Stream>,
    buffers: [Option<Buffer>; BUFFERS],
}

pub fn generate(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let modes = [Object::Steady, Object::Steady, Object::Fitful, Object::Fitful, Object::Untracked];
    let objects = (0..rng.usize(1..=3)).map(|_| rng.choice(modes).unwrap()).collect();
    let program = Program { objects, steps: Vec::new() };
    let mut generator = Generator { rng, program, streams: Vec::new(), buffers: [None; BUFFERS] };
    for stream in 0..STREAMS {
        let step = generator.new_stream(stream);
        generator.program.steps.push(step);
    }
    // With few buffers, the steps meet more often. Blocking calls open every gate, so most
    // programs have none.
    let (buffers, may_block) = (generator.rng.usize(2..=BUFFERS), generator.rng.u8(..4) == 0);
    while generator.program.steps.len() < STEPS {
        let step = generator.step(buffers, may_block);
        generator.program.steps.extend(step);
    }
    for buffer in (0..BUFFERS).filter(|&buffer| generator.buffers[buffer].is_some()) {
        let stream = generator.rng.usize(..STREAMS);
        generator.program.steps.push(Step::Read { buffer, stream, call: Call::Plain });
    }
    generator.program
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn new_stream(&mut self, stream: usize) -> Step {
        use StreamKind::*;
        let object = self.rng.usize(..self.program.objects.len());
        let new = Stream { object, made: self.program.steps.len() };
        match self.streams.get_mut(stream) {
            Some(old) => *old = new,
            None => self.streams.push(new),
        }
        Step::Stream {
            stream,
            object,
            kind: self.pick(&[Created, Created, Created, Legacy, PerThread]),
        }
    }

    /// A random step, unless its order would not be promised.
    fn step(&mut self, buffers: usize, may_block: bool) -> Option<Step> {
        use Call::*;
        let (buffer, stream) = (self.rng.usize(..buffers), self.rng.usize(..STREAMS));
        // Each step writes its own index, so a wrong byte names the step that it came from.
        let (on, byte) = (self.streams[stream], self.program.steps.len() as u8);
        let Some(target) = self.buffers[buffer] else {
            let handed_over = BufferKind::HandedOver(self.rng.usize(..STREAMS));
            let kind = self.pick(&[BufferKind::Slice, handed_over, BufferKind::Lease]);
            let is_lease = kind == BufferKind::Lease;
            self.buffers[buffer] =
                Some(if is_lease { Buffer::Lease } else { Buffer::Slice(Slice::unread(on)) });
            let byte = if kind == BufferKind::Slice { 0 } else { byte };
            return Some(Step::Create { buffer, kind, stream, byte });
        };
        let is_lease = matches!(target, Buffer::Lease);
        let is_allowed = |call: &Call| may_block || ![Staged, File].contains(call);
        Some(match self.rng.u8(..100) {
            0..7 => self.new_stream(stream),
            7..18 => Step::Shut { stream },
            18..23 => Step::Open { gate: self.rng.usize(..8) },
            23..31 => {
                self.buffers[buffer] = None;
                Step::Drop { buffer }
            }
            31..55 => {
                let call =
                    Some(self.pick(&[Plain, Plain, Ranges, Pitched, Staged, File, Fill, Cudarc]))
                        .filter(|call| is_allowed(call) && (is_lease || *call != Fill))?;
                self.buffers[buffer] = Some(self.after_write(target, on, call == Cudarc)?);
                let range = self.pick(&[(0, LEN), (0, LEN / 2), (LEN / 2, LEN)]);
                let byte = if call == Cudarc { 0 } else { byte };
                Step::Write { buffer, stream, call, range: range.0..range.1, byte }
            }
            55..78 => {
                let call =
                    Some(self.pick(&[Plain, Plain, Ranges, Pitched, Staged])).filter(is_allowed)?;
                self.buffers[buffer] = self.after_read(target, on, false);
                Step::Read { buffer, stream, call }
            }
            _ => {
                let from = Some(self.rng.usize(..buffers)).filter(|&from| from != buffer)?;
                let by_cudarc = !is_lease || self.rng.bool();
                let source = self.after_read(self.buffers[from]?, on, by_cudarc)?;
                self.buffers[buffer] = Some(self.after_write(target, on, by_cudarc)?);
                self.buffers[from] = Some(source);
                Step::Copy { from, to: buffer, stream, by_cudarc }
            }
        })
    }

    /// Whether cudarc orders its own use of a slice on this stream.
    fn cudarc_orders(&self, slice: Slice, on: Stream) -> bool {
        let is_steady = |stream: Stream| self.program.objects[stream.object] == Object::Steady;
        on == slice.owner || (is_steady(on) && is_steady(slice.owner))
    }

    fn after_read(&self, buffer: Buffer, on: Stream, by_cudarc: bool) -> Option<Buffer> {
        let Buffer::Slice(slice) = buffer else { return Some(buffer) };
        if !by_cudarc {
            return Some(Buffer::Slice(Slice { pool_read: true, hidden: false, ..slice }));
        }
        // Of cudarc's own readers on two streams, the second hides the first for good.
        let promised =
            self.cudarc_orders(slice, on) && slice.cudarc_read.is_none_or(|earlier| earlier == on);
        promised.then_some(Buffer::Slice(Slice {
            cudarc_read: Some(on),
            hidden: slice.pool_read,
            ..slice
        }))
    }

    fn after_write(&self, buffer: Buffer, on: Stream, by_cudarc: bool) -> Option<Buffer> {
        let Buffer::Slice(slice) = buffer else { return Some(buffer) };
        // Only the pool and the slice's own stream know of a read that cudarc has hidden.
        let promised =
            !by_cudarc || (self.cudarc_orders(slice, on) && (!slice.hidden || on == slice.owner));
        promised.then_some(Buffer::Slice(Slice::unread(slice.owner)))
    }
}
