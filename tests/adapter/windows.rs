//! One-sided accesses on each kind of link.

use drainline::{TransportKind, Windows, Worker};

use crate::{on, plain, wait};

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn puts_do_not_wait_for_each_other_with_or_without_rdma() {
    on(plain(), || {
        for transport in [TransportKind::RcX, TransportKind::Ud] {
            let builder = Worker::builder().transports([transport]);
            let [mut origin, mut target] = [(); 2].map(|()| builder.build().unwrap());
            let (windows, peer) = (Windows::new(), origin.connect(&target.address()).unwrap());
            target.serve(&windows);
            let window = windows.allocate(16).unwrap();
            let remote = origin.open_window(peer, &window.key()).unwrap();

            // The first put makes the link and locates the window.
            for count in [1, 16] {
                (0..count).for_each(|at| origin.try_put(&remote, at, &[count as u8]).unwrap());
                let flush = origin.post_flush(peer);
                wait(|| (target.progress(), origin.test(flush)).1).result().unwrap();
            }
            let mut bytes = [0; 16];
            window.read_at(0, &mut bytes).unwrap();
            assert_eq!(bytes, [16; 16], "{transport}");
        }
    });
}
