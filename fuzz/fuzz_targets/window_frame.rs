#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drainline_fuzz_targets::window_frame(input));
