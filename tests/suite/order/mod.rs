//! A search for wrong order: random programs, with streams shut at random, must read the same bytes
//! as they would if each step ended before the next began.
//!
//! `SEARCH_SEED` is the first program's seed, and `SEARCH_ROUNDS` the number of programs.

mod generate;
mod pages;
mod program;
mod run;

use std::{env, panic};

use generate::generate;
use program::{Program, Step};
use run::Rig;

use crate::support::*;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

fn check(rig: &Rig, program: &Program) {
    let reads = rig.run(&program.objects, program.steps.iter());
    let expected = program.in_sequence();
    assert_eq!(reads.len(), expected.len());
    for (read, (step, expected)) in reads.iter().zip(&expected) {
        assert_eq!(read, expected, "step {step} read the wrong bytes");
    }
    assert!(!on_stand_in() || sim("violations") == 0, "work ran on freed memory");
}

tests!(
    #[needs(Driver)]
    fn random_programs_of_pages_and_graphs_read_what_they_would_in_sequence() {
        let (pool, stream) = setup(8 * MIB);
        let device = DevicePool::builder().limit(MIB).reserve(MIB).build(stream.context()).unwrap();
        // As below, every kind of work runs first with no gate.
        (0..10).for_each(|seed| pages::check(&pool, &device, seed, false));
        search_seeds(150).for_each(|seed| pages::check(&pool, &device, seed, true));
    }

    #[needs(Driver)]
    fn random_programs_read_what_they_would_in_sequence() {
        let (rig, first) = (Rig::new(), setting("SEARCH_SEED", 0));
        // The driver loads the kernel for a kind of copy or fill at its first use, and waits for
        // the whole GPU then. So every kind runs first with no gate.
        for program in (0..20).map(generate) {
            rig.run(
                &program.objects,
                program.steps.iter().filter(|step| !matches!(step, Step::Shut { .. })),
            );
        }
        for seed in (0..setting("SEARCH_ROUNDS", 400)).map(|round| first.wrapping_add(round)) {
            let program = generate(seed);
            if panic::catch_unwind(panic::AssertUnwindSafe(|| check(&rig, &program))).is_err() {
                panic!("SEARCH_SEED={seed} SEARCH_ROUNDS=1 repeats this:\n{}", program.listing());
            }
        }
    }
);
