//! What a completion tells a server about its clients.

use drainline::Worker;

use crate::LONG;

#[test]
fn a_send_names_its_peer_however_it_ends() {
    let [mut server, first, second] = [(); 3].map(|()| Worker::new().unwrap());
    let peers = [&first, &second].map(|client| server.connect(&client.address()).unwrap());
    // The first send to each opens the link, and the later ones go straight into it.
    for peer in peers.repeat(3) {
        let send = server.post_send(peer, 1, vec![0; 8]);
        let sent = server.wait(send, LONG).unwrap();
        assert_eq!((sent.peer, sent.result()), (peer, Ok(())));
    }
    server.close_all(LONG).unwrap();
    for peer in peers {
        let send = server.post_send(peer, 1, vec![0; 8]);
        let refused = server.wait(send, LONG).unwrap();
        assert!(refused.peer == peer && refused.result().is_err());
    }
}
