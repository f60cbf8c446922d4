//! Whatever is missing removes only the transports that need it, and the reason is given.

use std::{fs, path::Path};

use drainline::{
    SetupError,
    TransportKind::{self, DcX, Rc, RcX, SharedMemory, Ud, Xrc},
    Worker,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use softnic::Options;

use crate::{on, on_prepared, plain};

const NETWORK: [TransportKind; 5] = [RcX, DcX, Rc, Xrc, Ud];

/// Holds that exactly `missing` are unavailable, each for a reason that contains `words`.
fn check_missing(missing: &[TransportKind], words: &str) {
    let worker = Worker::new().unwrap();
    for transport in [SharedMemory, RcX, DcX, Rc, Xrc, Ud] {
        let asked = Worker::builder().transports([transport]).build();
        if missing.contains(&transport) {
            let reason = worker.why_unavailable(transport).unwrap();
            assert!(reason.contains(words), "{transport}: {reason}");
            assert!(matches!(asked, Err(SetupError::Unavailable { .. })));
        } else {
            assert_eq!(worker.why_unavailable(transport), None);
            assert!(asked.unwrap().address().transports().contains(transport));
        }
    }
}

/// Runs `test` where the loader finds an empty file in place of `library`.
fn without(library: &str, test: impl FnOnce()) {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("without-{library}"));
    let hide = |_: &_, command: &mut std::process::Command| {
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join(library), []).unwrap();
        command.env("LD_LIBRARY_PATH", &directory);
    };
    on_prepared(plain(), hide, test);
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn without_dc_the_connections_remain() {
    on([Options { no_dc: true, ..Options::default() }], || check_missing(&[DcX], "DC target"));
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn without_libmlx5_the_provider_still_serves() {
    without("libmlx5.so.1", || check_missing(&[RcX, DcX, Xrc], "cannot load libmlx5.so.1"));
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn without_libibverbs_shared_memory_remains() {
    without("libibverbs.so.1", || check_missing(&NETWORK, "libibverbs.so.1"));
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn with_the_port_down_shared_memory_remains() {
    let check = || check_missing(&NETWORK, "mlx5_0:1: the port is not active");
    on_prepared(plain(), |fabric, _| fabric.set_port(0, false), check);
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn without_xrc_the_rest_remains() {
    on([Options { no_xrc: true, ..Options::default() }], || check_missing(&[Xrc], "has no XRC"));
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn with_little_locked_memory_shared_memory_remains_and_the_limit_is_named() {
    on([Options { memlock: true, ..Options::default() }], || {
        let limit = |bytes| {
            setrlimit(
                Resource::Memlock,
                Rlimit { current: Some(bytes), ..getrlimit(Resource::Memlock) },
            )
            .unwrap()
        };
        limit(4 << 20);
        check_missing(&[], "");
        limit(64 << 10);
        check_missing(&NETWORK, "the locked-memory limit is 64 KiB; raise it with `ulimit -l`");
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_named_device_is_refused_for_what_stops_the_plainest_transport() {
    without("libmlx5.so.1", || {
        let mut device = drainline::verbs::DeviceOptions::default();
        device.name = Some("mlx5_9".into());
        let refusal = Worker::builder().device(device).build().unwrap_err().to_string();
        assert!(refusal.contains("it is not mlx5_9"), "{refusal}");
    });
}
