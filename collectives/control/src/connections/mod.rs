//! A rank's connections to its peers: requests, links, exported memory and broadcasts.

pub mod broadcast;
mod fabric_probe;
pub mod link;
pub mod memory;
pub mod peer_probe;
pub mod registration;
pub mod request;
pub mod stripes;
