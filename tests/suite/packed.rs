//! Packing numbers with no loss. On a GPU, its kernels are checked against the host's code.

use crate::support::*;

const TILE: usize = 16 * KIB;

/// The bits of a number and of its exponent, and the share of their size that such weights take at most.
const TYPES: [(usize, usize, f64); 5] =
    [(16, 8, 0.68), (16, 5, 0.86), (8, 4, 0.86), (8, 5, 0.73), (32, 8, 0.84)];

/// `len` bytes of numbers that lie in a bell around zero, as weights do.
fn weights(width: usize, exponent: usize, len: usize) -> Vec<u8> {
    let (mut random, mantissa) = (fastrand::Rng::with_seed(len as u64), width - exponent - 1);
    let numbers = std::iter::repeat_with(|| {
        let bits = (0..12).map(|_| random.f32() - 0.5).sum::<f32>().to_bits();
        let biased = (bits >> 23 & 255).saturating_sub(127 + 4 - (1 << exponent.min(7)));
        bits >> 31 << (width - 1) | biased << mantissa | random.u32(..1 << mantissa)
    });
    numbers.flat_map(|number| number.to_le_bytes().into_iter().take(width / 8)).take(len).collect()
}

/// Packs on both sides, and unpacks on both. On the device, the bytes start `skip` into their buffers.
fn round_trip(pool: &Pool, stream: &Arc<CudaStream>, plain: &[u8], skip: usize) -> Packed<u8> {
    let (framed, len) = ([&vec![7; skip], plain, &[7; 16]].concat(), plain.len());
    let packed = pool.pack(&on_device(stream, &framed).slice(skip..skip + len), stream).unwrap();
    assert_eq!((&packed, packed.len()), (&pool.pack_slice(plain).unwrap(), len));

    let mut target = on_device(stream, &vec![7_u8; framed.len()]);
    let packed = packed.upload(&mut target.slice_mut(skip..), stream).unwrap().wait().unwrap();
    assert!(read(stream, &target) == framed, "{len} bytes from {skip}, on the device");
    let mut on_host = vec![7; len + 16];
    packed.unpack(&mut on_host).unwrap();
    assert!(on_host == framed[skip..], "{len} bytes on the host");
    packed
}

tests!(
    #[needs(Driver)]
    fn weights_of_each_type_shrink_and_come_back() {
        let (pool, stream) = setup(16 * MIB);
        for (width, exponent, most) in TYPES {
            let packed = round_trip(&pool, &stream, &weights(width, exponent, 20 * TILE), 0);
            let share = packed.bytes() as f64 / packed.len() as f64;
            assert!((most - 0.03..most).contains(&share), "{width} and {exponent} bits: {share}");
        }
    }

    /// Among them are the NaNs, infinities, subnormals and zeros of each type.
    #[needs(Driver)]
    fn every_pattern_of_bits_comes_back() {
        let (pool, stream) = setup(64 * MIB);
        for (width, exponent, _) in TYPES {
            // Float32 has every sign and exponent, each with the least, the next and the greatest mantissa.
            let patterns = Vec::from_iter((0..1 << if width == 16 { 16 } else { 11 }).map(
                |n: u32| match width {
                    32 => n >> 2 << 23 | [0, 1, 1 << 22, (1 << 23) - 1][n as usize % 4],
                    _ => n.wrapping_mul(40_503),
                },
            ));
            let size = width / 8;
            let mut plain = weights(width, exponent, 16 * size * patterns.len());
            for (pattern, place) in patterns.iter().zip(plain.chunks_mut(16 * size)) {
                place[..size].copy_from_slice(&pattern.to_le_bytes()[..size]);
            }
            // These take five eighths, so the whole is packed even where the rare numbers cost much.
            let len = plain.len();
            plain.resize(len * 3 / 2, 0);
            assert!(round_trip(&pool, &stream, &plain, 0).bytes() < len * (97 + 32) / 100);
        }
    }

    #[needs(Driver)]
    fn any_length_at_any_address_comes_back() {
        let (pool, stream) = setup(16 * MIB);
        for len in [0, 1, 15, TILE - 1, TILE, TILE + 1, 2 * TILE - 1, 5 * TILE + 4097] {
            for skip in [0, 1, 2, 8] {
                let packed = round_trip(&pool, &stream, &weights(16, 8, len), skip);
                assert_eq!(packed.bytes() < len, len >= TILE);
            }
        }
    }

    /// On a GPU there are far more tiles than run at once, and they cover each other at every distance.
    #[needs(Driver)]
    fn a_mixture_of_types_and_noise_comes_back() {
        let ((pool, stream), mut draw) = (setup(GIB), fastrand::Rng::with_seed(1));
        let mut kinds =
            TYPES.map(|(width, exponent, _)| weights(width, exponent, 3 * TILE)).to_vec();
        kinds.extend([random(1, 3 * TILE), vec![0; 3 * TILE], vec![0xFF; 3 * TILE]]);
        for noise_at_the_end in [0, if on_stand_in() { 8 * TILE } else { 32 * MIB }] {
            let count = if on_stand_in() { 100 } else { 8000 };
            let mut part = |_| &kinds[draw.usize(..kinds.len())][..4 * draw.usize(..3 * TILE / 4)];
            let plain =
                [Vec::from_iter((0..count).map(&mut part)).concat(), random(2, noise_at_the_end)];
            let packed = round_trip(&pool, &stream, &plain.concat(), 0);
            assert!(packed.bytes() < packed.len());
        }
    }

    #[needs(Driver)]
    fn what_would_gain_under_a_tenth_stays_plain() {
        let (pool, stream) = setup(16 * MIB);
        for (good, is_plain) in [(0, true), (9, true), (11, false)] {
            let plain = [weights(16, 8, good * TILE), random(1, (32 - good) * TILE)].concat();
            assert_eq!(round_trip(&pool, &stream, &plain, 0).bytes() == plain.len(), is_plain);
        }
    }

    #[needs(Driver)]
    fn pools_that_kernels_cannot_reach_pack_too() {
        let stream = context().new_stream().unwrap();
        let managed =
            Pool::builder().source(Source::Managed).limit(2 * MIB).build(stream.context());
        for pool in [unpinned(2 * MIB), managed.unwrap()] {
            assert!(round_trip(&pool, &stream, &weights(16, 8, 4 * TILE), 0).bytes() < 3 * TILE);
        }
    }

    #[needs(Driver)]
    fn the_lease_outlasts_uploads_that_nobody_waits_for() {
        let ((pool, stream), plain) = (setup(16 * MIB), weights(32, 8, 4 * TILE));
        let numbers = Vec::from_iter(plain.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)));
        let packed = round_trip(&pool, &stream, &plain, 0).bytes();
        let (mut first, mut second) =
            (on_device(&stream, &numbers), on_device(&stream, &[0; 20_000]));
        let shared = pool.pack(&first, &stream).unwrap();
        assert_eq!((shared.len(), shared.bytes()), (numbers.len(), packed));
        stream.memset_zeros(&mut first).unwrap();

        let gate = Gate::shut(&stream);
        drop(shared.clone().upload(&mut first, &stream).unwrap());
        drop(shared.upload(&mut second, &stream).unwrap());
        let _overwritten = filled(&pool, 0, packed);
        assert!(pool.stats().in_flight >= packed);
        gate.open();
        assert!(
            read(&stream, &first) == numbers && read(&stream, &second)[..numbers.len()] == numbers
        );
    }

    #[needs(Driver)]
    fn a_short_buffer_is_refused_and_nothing_is_lost() {
        let (pool, stream) = setup(16 * MIB);
        let packed = pool.pack_slice(&weights(16, 8, 2 * TILE)).unwrap();
        assert!(matches!(packed.unpack(&mut [0; 2 * TILE - 1]), Err(Error::TooShort { .. })));
        let mut error =
            packed.clone().upload(&mut zeros(&stream, 2 * TILE - 1), &stream).unwrap_err();
        assert!(matches!(error, Error::TooShort { .. }));
        assert_eq!(error.take_buffer(), Some(packed));
    }
);
