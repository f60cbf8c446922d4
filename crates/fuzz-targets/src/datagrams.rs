//! One end of a `ud` link, whose peer sends anything at all.

use std::time::Duration;

use drainline::proto::{
    Header, Urgency,
    handshake::Tokens,
    reliable::{Channel, Content, Packet, Spares, Terms, WINDOW},
};

use crate::take;

/// Long enough that packets are kept in both ways.
const MTU: usize = 104;
const LONGEST_FRAME: usize = 200;
/// Numbers start from their low halves, so small ones in the input are in turn, and ours wrap at once.
const TOKENS: Tokens = Tokens { ours: u32::MAX as u64, theirs: 1 << 32 };

/// Each step is a byte that selects a call and a byte that is its length or time. A datagram follows its step, without
/// the token.
pub fn datagrams(mut input: &[u8]) {
    let patience = Duration::from_secs(1);
    let mut channel =
        Channel::new(Terms { tokens: TOKENS, mtu: MTU, longest_frame: LONGEST_FRAME, patience });
    let (mut spares, mut now, mut pushed) = (Spares::new(MTU, 2), Duration::ZERO, 0);
    // Which pieces have come, and the first that the channel has said it expects.
    let (mut come, mut expected) = (Vec::new(), 0);
    while !input.is_empty() {
        let ([step, amount], mut sent) = (take(&mut input), Vec::new());
        let mut send = |bytes: &[u8]| {
            let has_room = step < 0xc0;
            sent.extend(has_room.then(|| bytes.to_vec()));
            has_room
        };
        let len = usize::from(amount);
        match step % 8 {
            0 if len <= LONGEST_FRAME && channel.has_room(len, Urgency::Control) => {
                let header = Header { kind: Header::WHOLE, word: pushed };
                channel.push((header, len), |_, out| out.fill(amount), &mut spares, &mut send);
                pushed += 1;
            }
            1 => {
                now += Duration::from_millis(amount.into());
                if !channel.handle_time(now, &mut spares) {
                    return;
                }
            }
            2 => {
                [Channel::hurry, Channel::probe, |channel: &mut Channel| _ = channel.is_answering()]
                    [len % 3](&mut channel)
            }
            _ => {
                let rest = input.split_off(..len.min(input.len())).unwrap_or_default();
                let datagram = [&TOKENS.ours.to_le_bytes(), rest].concat();
                come.extend(parse(&datagram));
                let deliver = |_, body: &[u8]| assert!(body.len() <= LONGEST_FRAME);
                let whole = channel.take_quickly(&datagram, |channel, news| {
                    channel.hear_with_whole(news, &mut spares)
                });
                if let Some((word, body)) = whole {
                    deliver(Header { kind: Header::WHOLE, word }, body);
                } else if channel.handle_datagram(&datagram, &mut spares, deliver).is_err() {
                    return;
                }
            }
        }
        channel.transmit(send);
        assert!(channel.arrived() <= pushed, "a frame that was never sent has arrived");
        assert!(sent.len() <= WINDOW + 1, "a datagram called forth a flood");
        for bytes in sent {
            let packet = Packet::parse(&bytes).expect("what it sends is well formed");
            assert!(bytes.len() <= MTU && packet.token == TOKENS.theirs);
            // A piece that waited for the queue is brought up to date, so these never go back.
            assert!(packet.expected >= expected);
            let is_true = (expected..packet.expected).all(|number| come.contains(&number));
            assert!(is_true, "it acknowledged a piece that never came");
            expected = packet.expected;
        }
    }
}

/// Holds that a datagram which parses is written back as it was. Returns its number, if it is a piece.
fn parse(datagram: &[u8]) -> Option<u32> {
    let (packet, mut again) = (Packet::parse(datagram)?, vec![0; datagram.len()]);
    assert_eq!((packet.emit(&mut again), &again[..]), (datagram.len(), datagram));
    if let Content::Piece(piece) = packet.content { Some(piece.number) } else { None }
}
