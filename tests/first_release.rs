//! A program written for version 0.1, which every later release must still compile and run. It is never edited.

use std::time::Duration;

use drainline::{
    Address, AddressError, Atomic, Completion, Error, Selector, SetupError, TransportKind,
    WindowKey, Windows, Worker,
};

const TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn a_program_for_the_first_release_still_runs() -> Result<(), Box<dyn std::error::Error>> {
    let mut sender = Worker::builder().close_timeout(TIMEOUT).build()?;
    let mut receiver = Worker::new()?;
    let address: Address = receiver.address().to_string().parse()?;
    let peer = sender.connect(&address)?;
    assert_eq!(
        sender.transport_to(peer)?.map(|it| it.transport),
        Some(TransportKind::SharedMemory)
    );

    let windows = Windows::new();
    receiver.serve(&windows);
    let window = windows.allocate(4096)?;
    let remote = sender.open_window(peer, &WindowKey::from_bytes(window.key().to_bytes()))?;
    let update = sender.post_update(&remote, 0, Atomic::Add(5_u64));
    sender.wait(update, TIMEOUT).ok_or("the update is unfinished")?.result()?;
    let mut word = [0; 8];
    window.read_at(0, &mut word)?;
    assert_eq!(u64::from_ne_bytes(word), 5);

    sender.try_send(peer, 0x11, b"copied")?;
    let mut pooled = sender.alloc(10_000)?;
    pooled.fill(7);
    let send = sender.post_send(peer, 0x22, pooled);
    let report = sender.close(peer, TIMEOUT)?;
    assert_eq!((report.delivered, report.undelivered, report.unknown), (2, 0, 0));
    assert_eq!(sender.wait(send, TIMEOUT).ok_or("the send is unfinished")?.buffer.len(), 10_000);
    drop(sender);

    let mut bytes = [0; 16];
    let envelope = receiver.recv(Selector::masked(0x01, 0x0f), &mut bytes, TIMEOUT)?;
    assert_eq!(&bytes[..envelope.len], b"copied");
    let from_sender = Selector::ANY.from_peer(envelope.source);
    receiver.post_recv(from_sender, Vec::with_capacity(10_000));
    match receiver.wait_any(TIMEOUT) {
        Some(Completion::Received(received)) => assert!(*received.buffer == [7; 10_000]),
        other => panic!("{other:?}"),
    }
    let end = receiver.recv(from_sender, &mut bytes, TIMEOUT);
    assert_eq!(end, Err(Error::PeerClosed(envelope.source)));
    Ok(())
}

#[test]
fn a_peer_that_cannot_be_reached_or_is_of_another_version_is_refused_at_connect() {
    let mut alone = Worker::builder().transports([TransportKind::Loopback]).build().unwrap();
    let other = Worker::new().unwrap();
    assert!(matches!(alone.connect(&other.address()), Err(SetupError::NoTransport { .. })));

    let mut bytes = other.address().as_bytes().to_vec();
    bytes[0] = 200;
    assert_eq!(Address::from_bytes(&bytes), Err(AddressError::Version(200)));
}
