//! What is asked of the source, and given back to it.

use super::*;

#[test]
fn a_chunk_that_the_source_refuses_is_halved_in_whole_requests() {
    let rig = Rig::new(999, &[320]);
    rig.take(320);
    rig.ledger().cap = Some(320 + 3);
    rig.lease(3, Wait::ForCopies).unwrap();
    assert_eq!(rig.ledger().asked, [39, 18, 9, 3]);
    assert_eq!((rig.stats().pin_calls, rig.stats().peak_reserved), (4, 323 * MIB));
}

#[test]
fn a_source_with_a_lower_limit_is_traded_with_unless_the_tier_can_serve() {
    for hoarded in [false, true] {
        let rig = Rig::new(99, &[2, 2, 4]);
        let block = rig.take(4);
        rig.ledger().cap = Some(8);
        rig.ledger().hoarded.extend(hoarded.then_some(block));
        assert_eq!(rig.lease(4, Wait::ForCopies).unwrap() == block, hoarded);
        assert_eq!(rig.ledger().released.len(), if hoarded { 0 } else { 2 });
    }
}

#[test]
fn a_trim_takes_the_smallest_chunk_that_is_enough_or_else_the_largest() {
    for (target, released) in
        [(20, &[][..]), (16, &[4]), (15, &[6]), (9, &[8, 4]), (0, &[8, 6, 4, 2])]
    {
        let rig = Rig::new(20, &[2, 4, 6, 8]);
        rig.ledger().busy.push(8);
        assert_eq!(rig.trim_to(target * MIB).unwrap(), released.iter().sum::<usize>() * MIB);
        assert_eq!(rig.ledger().released, released);
        assert!(rig.lock().resizer.is_none() && !rig.is_closed());
    }
}

#[test]
fn a_chunk_that_cannot_be_given_back_is_written_off_and_keeps_the_source_alive() {
    for stuck in [0, 4] {
        let rig = Rig::new(20, &[2, 4, 6]);
        rig.ledger().stuck.push(stuck);
        rig.tear_down();
        let Stats { reserved, written_off, .. } = rig.stats();
        assert_eq!([reserved, written_off, rig.ledger().held * MIB], [stuck * MIB; 3]);
        assert_eq!(Arc::strong_count(&rig.tier) > 1, stuck > 0);
    }
}

#[test]
fn a_reserve_that_is_refused_whole_is_taken_in_parts_if_there_is_that_much_memory() {
    let start = |reserve: usize, most_at_once, cap| {
        let rig = Rig::new(9999, &[]);
        *rig.ledger() = Ledger { most_at_once, cap, ..Ledger::default() };
        let result = rig.start(reserve * MIB).map(|()| rig.stats().reserved / MIB);
        (result.ok(), mem::take(&mut rig.ledger().asked))
    };
    assert_eq!(start(100, None, None), (Some(100), vec![100]));
    assert_eq!(start(100, Some(40), None), (Some(100), vec![100, 64, 32, 32, 32, 4]));
    assert_eq!(start(100, None, Some(70)), (None, vec![100, 64, 36]));
    assert_eq!(start(8, Some(1), None), (None, vec![8, 4, 2]));
    assert_eq!([1000, 1002].map(|reserve| start(reserve, Some(600), None).0), [Some(1000), None]);
}
