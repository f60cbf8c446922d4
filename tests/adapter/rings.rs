//! The raw API.

use drainline::{
    mlx5::{
        Access, Adapter, CompletionQueue, CqeSize, DcAddress, DeviceOptions, Error, Fault, Payload,
        PostError, Rc, Receiver, Retries, Route, SendRing, Work, Xrc, XrcDomain,
    },
    verbs::{self, GidKind},
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use softnic::{Link, Options, Rule};

use crate::{example, on, pattern, plain, varied, wait, with_fault};

struct Rig {
    adapter: Adapter,
    completions: CompletionQueue,
    receiver: Receiver,
}

impl Rig {
    fn new(size: CqeSize) -> Self {
        let adapter = Adapter::open(&DeviceOptions::default()).unwrap();
        let completions = adapter.completion_queue(1024, size).unwrap();
        Self { receiver: adapter.receiver(7, 1024, size).unwrap(), completions, adapter }
    }

    fn pair(&self, blocks: usize) -> [Rc; 2] {
        let mut pair =
            [(); 2].map(|()| self.adapter.rc(blocks, &self.completions, &self.receiver).unwrap());
        for (queue, peer) in [(0, pair[1].address()), (1, pair[0].address())] {
            pair[queue].connect(&peer, Access::all(), Retries::default()).unwrap();
        }
        pair
    }

    fn xrc_pair(&self, domain: &XrcDomain) -> [Xrc; 2] {
        let mut pair = [(); 2].map(|()| self.adapter.xrc(16, &self.completions, domain).unwrap());
        for (queue, peer) in [(0, pair[1].address()), (1, pair[0].address())] {
            pair[queue].connect(&peer, Access::all(), Retries::default()).unwrap();
        }
        pair
    }

    /// Waits for all that is posted, and returns the faults in order.
    fn finish<R: Route>(&mut self, ring: &mut SendRing<R>) -> Vec<Fault> {
        let mut faults = Vec::new();
        while ring.outstanding() > 0 {
            _ = ring.request_completion();
            let completion = wait(|| self.completions.poll());
            ring.complete(&completion).unwrap();
            faults.extend(completion.result.err());
        }
        faults
    }

    fn receive(&mut self) -> (Vec<u8>, Option<u32>) {
        wait(|| self.receiver.poll().map(|a| a.message.map(|m| (m.bytes.to_vec(), m.immediate))))
            .unwrap()
    }

    /// Sends every inline size, with and without registered bytes after it.
    fn check_sends<R: Route>(&mut self, ring: &mut SendRing<R>, to: &R, gap: usize) {
        let mut tail = self.adapter.buffer(300, Access::empty()).unwrap();
        tail.write(0, &pattern(300)[..]);
        for len in 0..=SendRing::<R>::MAX_INLINE {
            let rest = if len % 3 == 1 && len + 16 <= SendRing::<R>::MAX_INLINE { 300 } else { 0 };
            let head = pattern(len);
            let payload = Payload::gather(&[], &head[..], tail.slice(0..rest));
            ring.submit(to, Work::send_with(payload, len as u32)).unwrap();
            let (bytes, immediate) = self.receive();
            assert_eq!(
                (&bytes[gap..], immediate),
                (&[head, pattern(rest)].concat()[..], Some(len as u32))
            );
            assert_eq!(self.finish(ring), []);
        }
    }

    fn check_memory_operations<R: Route>(&mut self, ring: &mut SendRing<R>, to: &R) {
        let [mut ours, theirs] =
            [(); 2].map(|()| self.adapter.buffer(20_000, Access::all()).unwrap());
        let (bytes, word) = (pattern(9000), theirs.remote(9000));
        ours.write(0, &bytes[..]);
        for work in [
            Work::write_with(Payload::registered(ours.slice(0..9000)), theirs.remote(0), 5),
            Work::fetch_add(word, 0x0102, ours.slice(9000..9008)),
            Work::compare_swap(word, 1, 9, ours.slice(9008..9016)),
            Work::compare_swap(word, 0x0102, 7, ours.slice(9016..9024)),
            Work::read(theirs.remote(0), ours.slice(10_000..19_008)).fenced(),
        ] {
            ring.post(to, work).unwrap();
        }
        assert_eq!((self.finish(ring), self.receive()), (vec![], (vec![], Some(5))));
        let mut found = vec![0; 20_000];
        ours.read(0, &mut found);
        assert_eq!(found[9000..9024], [0, 0x0102, 0x0102].map(u64::to_ne_bytes).concat());
        assert_eq!(found[10_000..19_008], [bytes, 7u64.to_ne_bytes().to_vec()].concat());
    }
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn the_example_runs_to_its_end() {
    on(varied(), || example::main().unwrap());
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn every_operation_works_on_every_kind_of_queue_with_either_completion_size() {
    on(varied(), || {
        for mut rig in [CqeSize::Bytes64, CqeSize::Bytes128].map(Rig::new) {
            let [mut rc, _peer] = rig.pair(16);
            rig.check_sends(&mut rc, &(), 0);
            rig.check_memory_operations(&mut rc, &());

            let adapter = rig.adapter.clone();
            let mut ud = adapter.ud(16, &rig.completions, &rig.receiver, u32::MAX).unwrap();
            let route = adapter.ud_route(&ud.address()).unwrap();
            rig.check_sends(&mut ud, &route, 40);

            let retries = Retries::default();
            let target =
                adapter.dc_target(&rig.receiver, 0x0123_4567_89ab, Access::all(), retries).unwrap();
            let mut dci = adapter.dci(16, &rig.completions, retries).unwrap();
            let route = adapter.dc_route(&target.address()).unwrap();
            rig.check_sends(&mut dci, &route, 0);
            rig.check_memory_operations(&mut dci, &route);

            let domain = XrcDomain::open(adapter.device(), None).unwrap();
            rig.receiver = adapter.xrc_receiver(&domain, 7, 1024, CqeSize::Bytes128).unwrap();
            let ([mut xrc, _peer], route) =
                (rig.xrc_pair(&domain), rig.receiver.xrc_route().unwrap());
            rig.check_sends(&mut xrc, &route, 0);
            rig.check_memory_operations(&mut xrc, &route);
        }
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn one_xrc_connection_reaches_every_receiver_of_its_domain_and_no_other() {
    on([Options { allow: vec![Rule::Address], ..Options::default() }], || {
        let file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
        let rig_in = |file| {
            let mut rig = Rig::new(CqeSize::Bytes64);
            let domain = XrcDomain::open(rig.adapter.device(), file).unwrap();
            rig.receiver = rig.adapter.xrc_receiver(&domain, 7, 64, CqeSize::Bytes64).unwrap();
            (rig, domain)
        };
        let shared = Some(std::os::fd::AsFd::as_fd(&file));
        let [(mut first, domain), (mut second, _), (outsider, _)] =
            [shared, shared, None].map(rig_in);
        let [mut xrc, mut peer] = first.xrc_pair(&domain);
        for (word, rig) in (1..).zip([&first, &second, &outsider]) {
            xrc.submit(&rig.receiver.xrc_route().unwrap(), Work::send_with(Payload::empty(), word))
                .unwrap();
        }
        assert_eq!(first.finish(&mut xrc)[0].cause(), Fault { syndrome: 0x12, vendor: 0 }.cause());
        assert_eq!([first.receive().1, second.receive().1], [Some(1), Some(2)]);
        assert!(!outsider.receiver.is_ready());
        peer.stop().unwrap();
        wait(|| peer.is_drained().then_some(()));
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn batches_keep_their_order_past_the_wrap_of_every_16_bit_counter() {
    on(plain(), || {
        let mut rig = Rig::new(CqeSize::Bytes64);
        rig.receiver = rig.adapter.receiver(255, 64, CqeSize::Bytes64).unwrap();
        let [mut queue, _peer] = rig.pair(256);
        for batch in (0..70_000u32).step_by(200).map(|first| first..first + 200) {
            for number in batch.clone() {
                queue.post(&(), Work::send(Payload::inline(&number.to_le_bytes()))).unwrap();
            }
            assert_eq!(rig.finish(&mut queue), []);
            batch.for_each(|number| assert_eq!(rig.receive().0, number.to_le_bytes()));
        }
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_request_for_dropped_memory_fails_first_and_the_rest_are_flushed() {
    on([Options { allow: vec![Rule::DeregisteredRemote], ..Options::default() }], || {
        let mut rig = Rig::new(CqeSize::Bytes64);
        let [mut queue, _peer] = rig.pair(16);
        let gone = rig.adapter.buffer(8, Access::all()).unwrap().remote(0);
        // This is likely to get the same pages, and from a real kernel the same key.
        let successor = rig.adapter.buffer(8, Access::all()).unwrap();
        assert!(successor.remote(0).address >= gone.address + 8);
        queue.post(&(), Work::write(Payload::inline(b"late"), gone)).unwrap();
        queue.post(&(), Work::send(Payload::empty())).unwrap();
        let faults = rig.finish(&mut queue);
        assert!(
            matches!(faults[..], [first, a, b] if first.is_denied() && a.is_flush() && b.is_flush())
        );
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn draining_full_queues_more_often_than_there_are_buffers_loses_none() {
    on(varied(), || {
        let mut rig = Rig::new(CqeSize::Bytes128);
        for _ in 0..3 * rig.receiver.capacity() {
            let mut pair = rig.pair(16);
            while pair[0].submit(&(), Work::send(Payload::empty())) != Err(PostError::Full) {}
            pair.iter_mut().rev().for_each(|queue| queue.stop().unwrap());
            wait(|| {
                if let Some(completion) = rig.completions.poll() {
                    pair[0].complete(&completion).unwrap();
                }
                pair.iter_mut().all(|queue| queue.is_drained()).then_some(())
            });
            while rig.receiver.poll().is_some() {}
        }
        let [mut queue, _peer] = rig.pair(16);
        for _ in 0..rig.receiver.capacity() {
            queue.post(&(), Work::send(Payload::empty())).unwrap();
        }
        assert_eq!(rig.finish(&mut queue), []);
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn an_initiator_that_a_wrong_key_stopped_works_again_after_a_reset() {
    on(varied(), || {
        let mut rig = Rig::new(CqeSize::Bytes64);
        let (adapter, retries) = (rig.adapter.clone(), Retries::default());
        let target = adapter.dc_target(&rig.receiver, 1, Access::empty(), retries).unwrap();
        let mut dci = adapter.dci(16, &rig.completions, retries).unwrap();
        let route = adapter.dc_route(&target.address()).unwrap();
        let wrong = route.to_target(&DcAddress { key: 2, ..target.address() });
        dci.submit(&wrong, Work::send(Payload::inline(b"no")).signalled()).unwrap();
        assert!(matches!(rig.finish(&mut dci)[..], [fault] if fault.is_unreachable()));
        dci.reset().unwrap();
        dci.submit(&route, Work::send(Payload::inline(b"yes"))).unwrap();
        assert_eq!((rig.finish(&mut dci), rig.receive().0), (vec![], b"yes".to_vec()));
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn roce_takes_the_routable_version_2_gid_and_a_wrong_choice_is_explained() {
    on([Options { link: Link::Roce, ..Options::default() }], || {
        let [port] = &verbs::ports().unwrap()[..] else { panic!("there is one port") };
        assert_eq!((port.gid_index, port.gid_kind), (5, GidKind::RoceV2));
        let refusal = |name: &str, gid_index| {
            let mut options = DeviceOptions::default();
            (options.name, options.gid_index) = (Some(name.to_owned()), gid_index);
            Adapter::open(&options).err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert_eq!(refusal("mlx5_0:1", Some(1)), "");
        assert!(refusal("mlx5_0", Some(2)).contains("mlx5_0:1: GID 2 is empty"));
        assert!(refusal("mlx5_0:2", None).contains("mlx5_0:1: it is not mlx5_0:2"));
        assert!(refusal("mlx5_9", None).contains("mlx5_0: it is not mlx5_9"));
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_failed_registration_states_the_size_and_the_limit() {
    on([with_fault("failed-registration=1", 0)], || {
        let adapter = Adapter::open(&DeviceOptions::default()).unwrap();
        let error = adapter.buffer(3 << 20, Access::empty()).err().unwrap();
        assert!(matches!(error, Error::LockedMemory { .. }), "{error}");
        assert!(error.to_string().starts_with("cannot register 3 MiB: "), "{error}");
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_forked_child_that_drops_everything_leaves_its_parent_working() {
    on(plain(), || {
        let mut rig = Rig::new(CqeSize::Bytes64);
        let mut pair = rig.pair(16);
        let mut status = -1;
        // SAFETY: the child only drops values and exits.
        unsafe {
            match libc::fork() {
                0 => {
                    drop((rig, pair));
                    libc::_exit(0)
                }
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        pair[0].submit(&(), Work::send(Payload::inline(b"still here"))).unwrap();
        assert_eq!((status, rig.receive().0), (0, b"still here".to_vec()));
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn armed_queues_wake_a_sleeper_each_time_and_then_let_it_sleep() {
    on(varied(), || {
        let mut rig = Rig::new(CqeSize::Bytes128);
        let (device, [mut queue, _peer]) = (rig.adapter.device().clone(), rig.pair(16));
        let woken = |seconds| {
            let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
            poll(&mut [PollFd::new(&device.wakeups(), PollFlags::IN)], Some(&timeout)).unwrap() == 1
        };
        // More rounds than the receiver has entries, and than the arming sequence has numbers.
        for round in 0..20 {
            assert!(if round % 2 == 0 { rig.receiver.arm() } else { rig.completions.arm() });
            assert!(!woken(0));
            queue.submit(&(), Work::send(Payload::empty()).signalled()).unwrap();
            assert!(woken(60));
            device.clear_wakeups();
            assert_eq!((rig.receive().0, rig.finish(&mut queue)), (vec![], vec![]));
        }
    });
}

#[test]
fn a_queue_that_outlives_its_receiver_still_has_registered_buffers() {
    on(plain(), || {
        let mut rig = Rig::new(CqeSize::Bytes64);
        let [mut sender, _target] = rig.pair(16);
        rig.receiver = rig.adapter.receiver(7, 1024, CqeSize::Bytes64).unwrap();
        sender.submit(&(), Work::send(Payload::inline(&pattern(100)))).unwrap();
        assert_eq!(rig.finish(&mut sender), []);
    });
}
