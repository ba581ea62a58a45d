//! Writing back what has changed in a copy on the device.

use cudarc::driver::DevicePtr;
use pinpool::Mirror;

use crate::support::*;

tests!(
    #[needs(Driver)]
    fn exactly_the_tiles_that_have_changed_are_written_back() {
        const TILE: usize = Mirror::TILE;
        const LEN: usize = 5 * TILE + 48;
        let ((pool, stream), before) = (setup(MIB), random(1, LEN));
        let mut after = before.clone();
        // One bit; the sign of every float; two words that change places; and the short last tile.
        after[TILE - 1] ^= 1;
        after[2 * TILE..3 * TILE].iter_mut().skip(3).step_by(4).for_each(|byte| *byte ^= 0x80);
        after[3 * TILE..][..16].rotate_left(8);
        after[LEN - 1] ^= 0x80;

        let (mut original, mut copy) = (filled(&pool, 7, LEN + 16), on_device(&stream, &before));
        let digests = zeros(&stream, 8 * 6);
        let mirror = Mirror {
            original: original.as_mut_ptr().expose_provenance() as u64,
            copy: copy.device_ptr(&stream).0,
            bytes: LEN,
            digests: digests.device_ptr(&stream).0,
        };
        // SAFETY: all three are that long, and outlive the wait below.
        unsafe {
            mirror.remember(&stream).unwrap();
            stream.memcpy_htod(&after, &mut copy).unwrap();
            mirror.write_back(&stream).unwrap();
        }
        stream.synchronize().unwrap();
        [1, 4].into_iter().for_each(|tile| after[tile * TILE..][..TILE].fill(7));
        assert!(original[..LEN] == after && original[LEN..] == [7; 16]);
    }
);
