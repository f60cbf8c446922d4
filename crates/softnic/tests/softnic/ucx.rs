//! Unmodified UCX, under the client in `clients/ucx.c`.

use softnic::{Link, Options};

use crate::harness::{LINKS, awkward, client, on, passes};

/// Returns what the client printed.
fn exchanges_on_both_transports(flags: &[&str]) -> String {
    let plain = Options { no_blueflame: true, ..on(Link::InfiniBand) };
    let mut printed = String::new();
    for options in LINKS.map(on).into_iter().chain([awkward(Link::Roce), plain]) {
        for (transport, lane) in [("rc_x", "rc_mlx5/mlx5_0:1"), ("dc_x", "dc_mlx5/mlx5_0:1")] {
            let mut command = client("ucx", flags);
            command.env("UCX_TLS", transport).env("UCX_NET_DEVICES", "mlx5_0:1");
            let (output, counts) = passes(options.clone(), command);
            assert!(output.contains(lane) && !output.contains("ERROR"), "{output}");
            assert_eq!(output.matches("checked every byte").count(), 2, "{output}");
            assert!(counts.receive_cqes > 500, "{counts}");
            printed = output;
        }
    }
    printed
}

#[test]
#[ignore = "needs gcc, libucx-dev and ibverbs-providers"]
fn debians_ucx_delivers_every_byte_on_rc_x_and_dc_x() {
    exchanges_on_both_transports(&["-lucp", "-lucs"]);
}

#[test]
#[ignore = "needs gcc, and DRAINLINE_TEST_UCX_PREFIX naming an installation of UCX 1.22"]
fn long_ucx_1_22_delivers_every_byte_on_rc_x_and_dc_x() {
    let prefix = std::env::var("DRAINLINE_TEST_UCX_PREFIX").expect(
        "set DRAINLINE_TEST_UCX_PREFIX to where UCX 1.22 is installed, or pass `--skip long_`",
    );
    let flags = [
        format!("-I{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
    ];
    let flags: Vec<_> = flags.iter().map(String::as_str).chain(["-lucp", "-lucs"]).collect();
    let output = exchanges_on_both_transports(&flags);
    assert!(output.contains("UCX 1.22"), "{output}");
}
