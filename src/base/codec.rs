//! The packed form of floating-point numbers, and the host's code for it. `packed.cu` is the GPU's, and
//! makes the same bytes. The form lives only in memory, so it may change in any release.
//!
//! A few exponents cover nearly all of a model's weights, so those get short codes. The data is cut into
//! tiles, and each is tried as every [`Shape`], since nothing says what type it has. A packed tile has:
//!
//! 1. A header: the nine commonest exponents, the commonest first, and then the number of its shape.
//! 2. The rest of each number, which is its mantissa and then its sign.
//! 3. Three rounds of two-bit codes. 0 to 2 name one of that round's three exponents, and 3 leaves the
//!    number to the next round.
//! 4. A byte for each exponent that is still left, and then zeros up to a multiple of 16 bytes.
//!
//! Bits fill each byte from its lowest. A tile that this would not shorten stays as it is.

#![forbid(unsafe_code)]

use std::cmp::Reverse;

pub(crate) const TILE: usize = 16 << 10;
const HEADER: usize = 16;
const COMMON: usize = 9;

/// The bits of a number, and those of its exponent, which follow the sign.
#[derive(Clone, Copy)]
struct Shape(usize, usize);

/// bfloat16, float16, the two kinds of float8, and float32.
const SHAPES: [Shape; 5] = [Shape(16, 8), Shape(16, 5), Shape(8, 4), Shape(8, 5), Shape(32, 8)];

impl Shape {
    fn count(self) -> usize {
        8 * TILE / self.0
    }

    fn mantissa(self) -> usize {
        self.0 - self.1 - 1
    }

    /// The exponent and the rest of each number.
    fn split(self, tile: &[u8]) -> impl Iterator<Item = (usize, u32)> {
        tile.chunks_exact(self.0 / 8).map(move |bytes| {
            let number = bytes.iter().rfold(0, |high, &byte| high << 8 | u32::from(byte));
            let (sign, mantissa) = (number >> (self.0 - 1), number & mask(self.mantissa()));
            let exponent = number >> self.mantissa() & mask(self.1);
            (exponent as usize, sign << self.mantissa() | mantissa)
        })
    }

    fn join(self, exponent: u8, rest: u32) -> u32 {
        (rest >> self.mantissa()) << (self.0 - 1)
            | u32::from(exponent) << self.mantissa()
            | rest & mask(self.mantissa())
    }

    /// The bit at which the codes start.
    fn codes(self) -> usize {
        8 * HEADER + self.count() * (self.0 - self.1)
    }
}

fn mask(bits: usize) -> u32 {
    (1 << bits) - 1
}

/// How one tile would be packed in one shape.
struct Choice {
    shape: usize,
    /// The exponents, the commonest first, and the lower of two that tie.
    ranked: Vec<u8>,
    /// The bit at which each round's codes start, and then the whole exponents.
    starts: [usize; 4],
    len: usize,
}

impl Choice {
    fn new(tile: &[u8], number: usize) -> Choice {
        let (shape, mut counts) = (SHAPES[number], [0; 256]);
        shape.split(tile).for_each(|(exponent, _)| counts[exponent] += 1);
        let mut ranked = Vec::from_iter(0..=mask(shape.1) as u8);
        ranked.sort_by_key(|&exponent| Reverse(counts[usize::from(exponent)]));
        let left = |after: usize| ranked[after..].iter().map(|&it| counts[usize::from(it)]).sum();
        let [first, second, third, whole]: [usize; 4] = [0, 3, 6, COMMON].map(left);
        let (codes, bytes) = (shape.codes(), (2 * (first + second + third)).next_multiple_of(8));
        let starts = [0, 2 * first, 2 * (first + second), bytes].map(|bit| codes + bit);
        Choice { shape: number, starts, len: (starts[3] / 8 + whole).next_multiple_of(16), ranked }
    }

    fn best(tile: &[u8]) -> Choice {
        let all = (0..SHAPES.len()).map(|number| Choice::new(tile, number));
        all.min_by_key(|choice| choice.len).expect("there are shapes")
    }
}

/// How long this tile is when packed. It is [`TILE`] for one that stays as it is.
pub(crate) fn measure(tile: &[u8]) -> usize {
    Choice::best(tile).len.min(TILE)
}

/// `packed` is as long as [`measure`] says.
pub(crate) fn encode(tile: &[u8], packed: &mut [u8]) {
    if packed.len() == TILE {
        return packed.copy_from_slice(tile);
    }
    let Choice { shape: number, ranked, mut starts, .. } = Choice::best(tile);
    let (shape, mut ranks, mut rests) = (SHAPES[number], [0; 256], 8 * HEADER);
    ranked.iter().enumerate().for_each(|(rank, &exponent)| ranks[usize::from(exponent)] = rank);
    packed.fill(0);
    packed[..COMMON].copy_from_slice(&ranked[..COMMON]);
    packed[COMMON] = number as u8;
    let mut put = |at: &mut usize, value: u32, bits: usize| {
        let bytes = (value << (*at % 8)).to_le_bytes();
        packed[*at / 8..].iter_mut().zip(bytes).for_each(|(byte, more)| *byte |= more);
        *at += bits;
    };
    for (exponent, rest) in shape.split(tile) {
        put(&mut rests, rest, shape.0 - shape.1);
        let rank = ranks[exponent];
        for (first, at) in
            [0, 3, 6].into_iter().zip(&mut starts).filter(|(first, _)| rank >= *first)
        {
            put(at, (rank - first).min(3) as u32, 2);
        }
        if rank >= COMMON {
            put(&mut starts[3], exponent as u32, 8);
        }
    }
}

pub(crate) fn decode(packed: &[u8], tile: &mut [u8]) {
    if packed.len() == TILE {
        return tile.copy_from_slice(packed);
    }
    // A read of four bytes may pass the end of the packed ones.
    let mut padded = [0; TILE];
    padded[..packed.len()].copy_from_slice(packed);
    let take = |at: &mut usize, bits: usize| {
        let word = u32::from_le_bytes(*padded[*at / 8..].first_chunk().expect("it is padded"));
        let value = word >> (*at % 8) & mask(bits);
        *at += bits;
        value
    };
    let shape = SHAPES[usize::from(packed[COMMON])];
    let (mut ranks, mut at) = (vec![0; shape.count()], shape.codes());
    for round in [0, 3, 6] {
        ranks.iter_mut().filter(|rank| **rank == round).for_each(|rank| *rank += take(&mut at, 2));
    }
    let (mut whole, mut rests) = (at.next_multiple_of(8), 8 * HEADER);
    for (bytes, rank) in tile.chunks_exact_mut(shape.0 / 8).zip(ranks) {
        let is_common = (rank as usize) < COMMON;
        let exponent = if is_common { packed[rank as usize] } else { take(&mut whole, 8) as u8 };
        let number = shape.join(exponent, take(&mut rests, shape.0 - shape.1)).to_le_bytes();
        bytes.iter_mut().zip(number).for_each(|(byte, value)| *byte = value);
    }
}

/// An entry of the table that goes with the packed tiles, as `Entry` in `packed.cu`.
///
/// They are unpacked in place. They are put at the end of the room that the plain tiles will take, so a plain
/// tile covers only its own packed one and earlier ones. The first word is where a packed tile starts in that
/// room. The low half of the second is the first packed tile that this plain one covers, and the high half is
/// the kernel's own. One more entry has the end of the room.
pub(crate) type Entry = [u64; 2];

/// The table for packed tiles of these lengths.
pub(crate) fn table(lens: &[u32]) -> Vec<Entry> {
    let mut table = vec![[(lens.len() * TILE) as u64, 0]; lens.len() + 1];
    for (tile, &len) in lens.iter().enumerate().rev() {
        table[tile][0] = table[tile + 1][0] - u64::from(len);
    }
    for tile in 0..lens.len() {
        table[tile][1] = table[1..].partition_point(|next| next[0] <= (tile * TILE) as u64) as u64;
    }
    table
}

/// Turns the packed tiles at the end of `room` into the plain ones.
pub(crate) fn decode_in_place(table: &[Entry], room: &mut [u8]) {
    for (tile, [[start, _], [end, _]]) in table.array_windows().enumerate() {
        let packed = room[*start as usize..*end as usize].to_vec();
        decode(&packed, &mut room[tile * TILE..][..TILE]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel waits for only three.
    #[test]
    fn a_plain_tile_covers_no_later_packed_one_and_at_most_three_from_the_first_in_its_entry() {
        let shortest = measure(&[0; TILE]) as u32;
        let lens = Vec::from_iter((0..600_u32).map(|n| match n * n / 7 % 5 {
            0 => TILE as u32,
            1 => shortest + 16 * (n % 300),
            _ => shortest,
        }));
        let table = table(&lens);
        for (tile, [_, first]) in table[..lens.len()].iter().enumerate() {
            let (start, end) = ((tile * TILE) as u64, ((tile + 1) * TILE) as u64);
            let allowed = *first as usize..=tile.min(*first as usize + 2);
            let mut covered =
                (0..lens.len()).filter(|&n| table[n][0] < end && table[n + 1][0] > start);
            assert!(covered.all(|other| allowed.contains(&other)), "tile {tile}");
        }
    }
}
