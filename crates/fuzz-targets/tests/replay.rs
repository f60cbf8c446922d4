//! Replays each target's corpus, and inputs made by damaging its entries.

use std::{fs, path::Path};

use drainline_fuzz_targets as targets;

const MUTANTS: usize = 2000;

fn replay(name: &str, target: fn(&[u8])) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/corpus").join(name);
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    assert!(!paths.is_empty(), "{name} has no corpus");
    let mut random = fastrand::Rng::with_seed(1);
    for path in &paths {
        println!("{}", path.display());
        let entry = fs::read(path).unwrap();
        target(&entry);
        for _ in 0..MUTANTS / paths.len() {
            let mut mutant = entry.clone();
            for _ in 0..random.usize(1..=1 + entry.len() / 8) {
                mutant[random.usize(..entry.len())] = random.u8(..);
            }
            target(&mutant);
        }
    }
}

macro_rules! corpora {
    ($($target:ident),*) => {
        mod the_properties_hold_on_the_corpus_of {
            $(#[test]
            fn $target() {
                super::replay(stringify!($target), super::targets::$target);
            })*
        }
    };
}

corpora!(
    address,
    closing,
    completion,
    control_frame,
    datagrams,
    fifo,
    handshake,
    hostile_peer,
    matching,
    sm_link,
    window_frame
);
