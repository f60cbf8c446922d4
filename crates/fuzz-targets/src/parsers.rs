//! Whatever a parser accepts means what its bytes say, and means the same when written out again.

use drainline::{
    Address, AddressError,
    mlx5::{Cqe, Placement},
    nic::{Packet, Says},
    proto::{
        Header,
        handshake::{Reaction, Tokens},
        window::wire::{self as window, Request},
        wire::{CONTROL_BODY, Carriage, Control},
    },
};
use zerocopy::FromBytes;

use crate::take;

/// A kind, a word and a body.
pub fn control_frame(mut input: &[u8]) {
    let parse =
        |header, body: &[u8]| Control::parse(header, body.len(), |out| out.copy_from_slice(body));
    let [kind] = take(&mut input);
    let header = Header { kind, word: u64::from_le_bytes(take(&mut input)) };
    let Ok(control) = parse(header, input) else { return };
    assert!(kind < Header::KINDS && input.len() <= CONTROL_BODY);

    let mut padded = input.to_vec();
    padded.resize(CONTROL_BODY, 0);
    assert_eq!(parse(header, &padded), Ok(control), "trailing zeros changed the meaning");
    let (emitted, body) = control.emit();
    assert_eq!((emitted.kind, parse(emitted, body.bytes())), (kind, Ok(control)));

    let outlives_sender = match control {
        Control::Announce(announcement) => {
            matches!(announcement.carriage, Carriage::At(remote) if remote.durable)
        }
        Control::Moved { .. } => true,
        _ => false,
    };
    assert_eq!(header.ends_message(), outlives_sender);
}

/// The body of a one-sided request or of its answer.
pub fn window_frame(input: &[u8]) {
    if let Some(&first) = input.first()
        && let Ok(verdict) = window::parse_verdict(first)
    {
        assert_eq!(window::emit_verdict(verdict), first);
    }
    let Ok((fields, _)) = window::Fields::read_from_prefix(input) else { return };
    let Ok((request, offset)) = Request::parse(&fields) else { return };
    assert_eq!(offset.to_le_bytes(), input[8..16]);
    assert!(request.result_len() < window::LONGEST_ANSWER, "its answer would not fit a frame");
    assert_eq!(Request::parse(&request.emit(offset)), Ok((request, offset)));
}

/// An address, as bytes or as text.
pub fn address(input: &[u8]) {
    let from_bytes = Address::from_bytes(input);
    match &from_bytes {
        Ok(address) => assert_eq!(address.as_bytes(), input),
        Err(AddressError::Version(version)) => assert_eq!(Some(version), input.first()),
        Err(error) => assert_eq!(*error, AddressError::Length(input.len())),
    }
    let digits: String = input.iter().map(|byte| format!("{byte:02X}")).collect();
    assert_eq!(format!("drainline:{digits}").parse(), from_bytes, "the two forms disagree");

    let text = String::from_utf8_lossy(input);
    if let Ok(address) = text.parse::<Address>() {
        let typed: String = text.split_whitespace().collect();
        assert_eq!(address.to_string(), typed.trim_start_matches('\u{feff}').to_ascii_lowercase());
        assert_eq!(Address::from_bytes(address.as_bytes()), Ok(address));
    }
}

/// A run of datagrams for one link that is connecting.
pub fn handshake(input: &[u8]) {
    // This version, and all the other bytes alike, so the worker's secret is eight of them.
    let [worker, stranger] = [1, 2].map(|filler| {
        let mut bytes = [filler; Address::LEN];
        bytes[0] = 2;
        Address::from_bytes(&bytes).expect("it is well formed")
    });
    let (mut link, mut connecting, mut connects) = (Tokens { ours: 7, theirs: 0 }, true, 0);
    for packet in input.chunks(Packet::LEN).filter_map(|bytes| Packet::parse(bytes, &worker)) {
        let bytes = packet.emit(&worker);
        assert_eq!(Packet::parse(&bytes, &worker), Some(packet));
        assert_eq!(Packet::parse(&bytes, &stranger), None, "it was read without its secret");
        let Says::Hello { .. } = packet.says else { continue };

        let before = link;
        let reaction = link.handle_hello(packet.tokens, connecting);
        match reaction {
            Reaction::Answer { connect } | Reaction::Establish { connect } => {
                connects += u32::from(connect);
                assert!(connecting && connects == 1, "a queue is connected exactly once");
                assert_eq!(link, Tokens { ours: 7, theirs: packet.tokens.ours });
                assert!(before.theirs == 0 || before == link, "the link changed its peer");
                connecting = matches!(reaction, Reaction::Answer { .. });
                assert!(connecting || packet.tokens == link.reversed(), "it came up with no echo");
            }
            Reaction::Ignore | Reaction::Refuse | Reaction::Supersede => assert_eq!(link, before),
        }
    }
}

/// A completion entry, compared with a reading of the adapter's layout by plain offsets.
pub fn completion(mut input: &[u8]) {
    let entry: [u8; 64] = take(&mut input);
    let word = |at: usize| u32::from_be_bytes(take(&mut &entry[at..]));
    let (opcode, queue, counter) = (entry[63] >> 4, word(56) & 0xff_ffff, (word(60) >> 16) as u16);
    let fault = match Cqe::parse(&entry) {
        Cqe::Send(send) => {
            assert_eq!((send.qp.get(), send.counter), (queue, counter));
            assert_eq!(opcode, if send.result.is_ok() { 0 } else { 13 });
            send.result.err()
        }
        Cqe::Receive(receipt) => {
            assert_eq!((receipt.qp.get(), receipt.slot), (queue, counter));
            assert_eq!(receipt.immediate, matches!(opcode, 1 | 3).then(|| word(36)));
            let placement = match (opcode, entry[63] >> 2 & 3) {
                (1, _) => Some(Placement::Written(word(44))),
                (2 | 3, 0) => Some(Placement::Buffer(word(44))),
                (2 | 3, 2) => Some(Placement::BeforeCompletion(word(44))),
                (2 | 3, _) => Some(Placement::Completion(word(44))),
                (14, _) => None,
                _ => panic!("opcode {opcode} is no receive"),
            };
            assert_eq!(receipt.result.ok(), placement);
            receipt.result.err()
        }
        Cqe::Other(other) => {
            assert!(other == opcode && !matches!(opcode, 0..=3 | 13 | 14));
            None
        }
    };
    if let Some(fault) = fault {
        assert_eq!([fault.vendor, fault.syndrome], entry[54..56]);
        assert!(fault.to_string().contains(&format!("{:#04x}", fault.syndrome)));
    }
}
