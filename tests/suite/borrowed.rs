//! Streams and device memory from the bare driver, as another library's would be.

use pinpool::{
    DeviceSpan, RawCopy, assume_cores, borrow_stream,
    checkpoint::{self, Checkpoint, Dtype, Tensor},
    cudarc::driver::{DeviceSlice, result},
};

use crate::support::*;

/// A stream and the memory on it, of which cudarc knows nothing.
struct Theirs {
    handle: sys::CUstream,
    stream: Arc<CudaStream>,
    addresses: Vec<u64>,
}

impl Theirs {
    fn new(context: &Arc<CudaContext>) -> Theirs {
        context.bind_to_thread().unwrap();
        let handle = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        // SAFETY: the stream is of this context, and is destroyed only when the test has ended.
        let stream = unsafe { borrow_stream(context, handle) }.unwrap();
        Theirs { handle, stream, addresses: Vec::new() }
    }

    fn allocate(&mut self, len: usize) -> DeviceSpan<u8> {
        // SAFETY: the memory is used only in the order of this stream, until the drop frees it.
        unsafe {
            let address = result::malloc_async(self.handle, len.max(1)).unwrap();
            self.addresses.push(address);
            DeviceSpan::from_raw_parts(address, len, &self.stream)
        }
    }

    fn read(&self, span: &DeviceSpan<u8>) -> Vec<u8> {
        let (mut bytes, address) = (vec![0; span.len()], span.device_ptr(&self.stream).0);
        // SAFETY: both sides are that long, and the copy has ended before `bytes` is used.
        unsafe {
            result::memcpy_dtoh_async(&mut bytes, address, self.handle).unwrap();
            result::stream::synchronize(self.handle).unwrap();
        }
        bytes
    }
}

impl Drop for Theirs {
    fn drop(&mut self) {
        // SAFETY: nothing uses the memory or the stream any more.
        unsafe {
            self.addresses
                .iter()
                .for_each(|&address| result::free_async(address, self.handle).unwrap());
            result::stream::synchronize(self.handle).unwrap();
            result::stream::destroy(self.handle).unwrap();
        }
    }
}

tests!(
    #[needs(Driver)]
    fn slices_and_files_are_staged_to_and_from_bare_memory_on_a_bare_stream() {
        let (pool, ours) = setup(8 * MIB);
        let (mut theirs, data) = (Theirs::new(ours.context()), random(1, 20 * MIB + 3));
        let (mut span, stream) = (theirs.allocate(data.len()), Arc::clone(&theirs.stream));
        let gate = Gate::shut(&stream);
        gate.holds_back(|| pool.upload_slice(&data, &mut span, &stream).unwrap());
        assert!(theirs.read(&span) == data);

        let (other, mut back) = (random(2, data.len()), vec![0; data.len()]);
        pool.upload_file(file_of(&other).as_file(), 0..other.len() as u64, &mut span, &stream)
            .unwrap();
        pool.download_slice(&span, &mut back, &stream).unwrap();
        assert!(back == other);
    }

    #[needs(Driver)]
    fn a_raw_copy_is_staged_only_where_that_gains_and_follows_its_stream_from_any_memory() {
        assume_cores(16);
        let (pool, ours) = setup(64 * MIB);
        let (mut theirs, mut data) = (Theirs::new(ours.context()), random(1, 20 * MIB + 3));
        let (mut span, mut back) = (theirs.allocate(data.len()), vec![0; data.len()]);
        let (on_device, stream) = (span.device_ptr(&theirs.stream).0, theirs.handle);
        let copy = |host: &mut [u8], is_upload| {
            let (bytes, host) = (host.len(), host.as_mut_ptr().cast());
            RawCopy { host, on_device, bytes, stream, is_upload }
        };
        // SAFETY: each copy is of the span and of a buffer that outlives it, on the span's stream.
        let (gains, run) = unsafe {
            (
                |copy: RawCopy| copy.is_worth_staging(&pool, ours.context()),
                |copy: RawCopy| copy.run(&pool, ours.context()),
            )
        };
        assert!(gains(copy(&mut data, true)) && gains(copy(&mut back, false)));
        run(copy(&mut data, true)).and_then(|()| run(copy(&mut back, false))).unwrap();
        assert!(back == data && !gains(copy(&mut data[..MIB], true)));

        // The stream has yet to fill this pinned source, so reading it early would give old bytes.
        let mut pinned = filled(&pool, 0, 4 * MIB);
        let from_pinned = copy(&mut pinned, true);
        assert!(!gains(from_pinned));
        let (nines, host) = (filled(&pool, 9, 4 * MIB), from_pinned.host.expose_provenance());
        let (handle, gate) = (stream.expose_provenance(), Gate::shut(&theirs.stream));
        let filling = pinned.download(&span, &theirs.stream).unwrap();
        nines.upload(&mut span, &theirs.stream).unwrap();
        gate.holds_back(|| {
            let host = std::ptr::with_exposed_provenance_mut(host);
            let stream = std::ptr::with_exposed_provenance_mut(handle);
            run(RawCopy { host, on_device, bytes: 4 * MIB, stream, is_upload: true }).unwrap();
        });
        assert!(theirs.read(&span) == data);
        drop(filling);

        begin_capture(&theirs.stream);
        assert!(!gains(copy(&mut data, true)));
        assert!(matches!(run(copy(&mut data, true)), Err(Error::Capturing { .. })));
        end_capture(&theirs.stream);
        let _all = pool.lease::<u8>(64 * MIB).unwrap();
        assert!(!gains(copy(&mut data, true)));
    }

    #[needs(Driver)]
    fn a_checkpoint_is_saved_from_and_loaded_into_bare_memory_on_a_bare_stream() {
        let (pool, ours) = setup(8 * MIB);
        let (mut theirs, folder) = (Theirs::new(ours.context()), tempfile::tempdir().unwrap());
        let (path, stream) = (folder.path().join("model.safetensors"), Arc::clone(&theirs.stream));
        let values = [("bias", random(1, 40)), ("weight", random(2, 3 * MIB))];
        let tensors = values.each_ref().map(|(name, bytes)| {
            let mut data = theirs.allocate(bytes.len());
            pool.upload_slice(bytes, &mut data, &stream).unwrap();
            (name, Tensor { dtype: Dtype::U8, shape: vec![bytes.len()], data })
        });
        let named = tensors.iter().map(|(name, tensor)| (name, tensor));
        checkpoint::save(&path, named, None, &pool, &stream).unwrap();

        let mut asked = Vec::new();
        let allocate = |name: &str, len| {
            asked.push(name.to_owned());
            Ok(theirs.allocate(len))
        };
        let loaded =
            Checkpoint::open(&path).unwrap().load_into(allocate, &pool, &stream, |_| Ok(()));
        let loaded = loaded.unwrap();
        assert_eq!(asked, ["bias", "weight"]);
        assert!(values.iter().all(|(name, bytes)| theirs.read(&loaded[*name].data) == *bytes));
    }

    #[needs(Driver)]
    fn a_copy_on_another_stream_takes_its_turn_with_the_spans_own() {
        let (pool, ours) = setup(8 * MIB);
        let mut theirs = Theirs::new(ours.context());
        let mut span = theirs.allocate(MIB);
        let gate = Gate::shut(&theirs.stream);
        filled(&pool, 1, MIB).upload(&mut span, &theirs.stream).unwrap();
        let copy = pool.download(&span, &ours).unwrap();
        assert_all(&gate.holds_back(|| copy.wait().unwrap()), 1);

        let gate = Gate::shut(&ours);
        filled(&pool, 2, MIB).upload(&mut span, &ours).unwrap();
        let copy = pool.download(&span, &theirs.stream).unwrap();
        assert_all(&gate.holds_back(|| copy.wait().unwrap()), 2);
    }
);
