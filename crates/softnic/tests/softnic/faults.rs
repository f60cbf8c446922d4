//! Each fault is seen by a client, and the same client sees nothing without it.

use softnic::{Fault, FaultKind, Options};

use crate::harness::{passes, scenario, verbs_tests, with_faults};

fn sees(options: Options, name: &str) -> String {
    passes(options, scenario(&format!("transport/{name}"))).0
}

#[test]
fn a_fault_is_a_name_and_an_optional_chance() {
    assert_eq!("late-wqe".parse(), Ok(Fault::from(FaultKind::LateWqe)));
    assert_eq!("rnr=0.5".parse(), Ok(Fault { kind: FaultKind::Rnr, chance: 0.5 }));
    assert!("rnr=2".parse::<Fault>().unwrap_err().contains("from 0 to 1"));
    assert!("late".parse::<Fault>().unwrap_err().contains("late-wqe, late-payload"));
}

verbs_tests! {
    fn wqes_payloads_and_completions_can_be_late() {
        #[cfg(target_arch = "x86_64")]
        {
            assert_eq!(sees(Options::default(), "lateness"), "payload=0 completion=0");
            assert_eq!(sees(with_faults("late-completion=1"), "lateness"), "payload=0 completion=1");
        }
        for fault in ["late-wqe=1", "late-payload=1"] {
            assert_eq!(sees(with_faults(fault), "lateness"), "payload=1 completion=1");
        }
    }

    fn an_srq_can_complete_out_of_order_and_abort_a_receive() {
        assert_eq!(sees(Options::default(), "two_dcis"), "swapped=0 aborted=0");
        assert_eq!(sees(with_faults("late-payload=0.5"), "two_dcis"), "swapped=1 aborted=0");
        assert_eq!(sees(with_faults("aborted-receive=0.2"), "two_dcis"), "swapped=0 aborted=1");
    }

    fn a_responder_can_refuse_although_it_has_a_receive() {
        let naks = |options| passes(options, scenario("transport/operations")).1.rnr_naks;
        assert_eq!(naks(Options::default()), 0);
        assert!(naks(with_faults("rnr=0.5")) > 0);
    }

    fn the_seed_decides_which_datagrams_are_lost() {
        let losses = |seed| sees(Options { seed, ..with_faults("lost-datagram=0.5") }, "datagram_losses");
        assert!(!sees(Options::default(), "datagram_losses").contains('-'));
        assert!(losses(1).contains("+-"));
        assert_eq!(losses(1), losses(1));
        assert_ne!(losses(1), losses(2));
    }

    fn retries_can_be_exceeded_whether_or_not_the_message_arrived() {
        let arrivals = sees(with_faults("retries-exceeded=1"), "exceeded_retries");
        assert!(arrivals.contains('+') && arrivals.contains('-'), "{arrivals}");
    }

    fn a_message_outlasts_a_short_loss_of_its_port() {
        assert_eq!(passes(with_faults("port-down=1"), scenario("transport/port_flap")).1.faults, 1);
    }

    fn a_registration_can_fail() {
        let options = with_faults("failed-registration=1");
        assert_eq!(passes(options, scenario("transport/failed_registration")).1.faults, 1);
    }
}
