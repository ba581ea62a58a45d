//! Copying bytes that the processor will not read again.

/// As `to.copy_from_slice(from)`, but the bytes go straight to memory. A GPU reads them from there
/// nearly twice as fast as from the caches of the cores that wrote them.
#[cfg(all(target_arch = "x86_64", not(miri)))]
pub(crate) fn copy_past_caches(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm_stream_si128};
    /// The processor's own prefetching stops at the end of each page.
    const AHEAD: usize = 1024;

    let (head, lines, tail) = bytemuck::pod_align_to_mut::<u8, [__m128i; 4]>(to);
    let (from_head, from) = from.split_at(head.len());
    let (from_lines, from_tail) = from.as_chunks::<64>();
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    assert_eq!(lines.len(), from_lines.len());
    // SAFETY: every x86-64 has SSE2, and a prefetch of any address is harmless. Each store is to an
    // aligned word that is borrowed, and the fence orders them all before that borrow ends.
    unsafe {
        for (line, from) in lines.iter_mut().zip(from_lines) {
            _mm_prefetch(from.as_ptr().wrapping_add(AHEAD).cast(), _MM_HINT_T0);
            let words: [__m128i; 4] = bytemuck::pod_read_unaligned(from);
            line.iter_mut().zip(words).for_each(|(to, word)| _mm_stream_si128(to, word));
        }
        _mm_sfence();
    }
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
pub(crate) fn copy_past_caches(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_arrives_at_every_alignment_and_nothing_beside_it_changes() {
        let from = Vec::from_iter(1..=255_u8);
        for (at, len) in (0..20).flat_map(|at| (0..200).step_by(7).map(move |len| (at, len))) {
            let (mut to, mut expected) = ([0; 256], [0; 256]);
            super::copy_past_caches(&mut to[at..at + len], &from[3..3 + len]);
            expected[at..at + len].copy_from_slice(&from[3..3 + len]);
            assert_eq!(to, expected);
        }
    }
}
