//! Live capture by the binary, of real clients and a real broker.

mod accounting;
mod capture_filter;
mod diagnosis;
mod live_capture;
mod management;
mod pcap_output;
mod privileges;
mod termination;
