//! Collective communication across hardware vendors.
