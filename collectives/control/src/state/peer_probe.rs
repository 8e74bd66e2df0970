//! How far the probe of peer access has come.

use std::sync::{Arc, LazyLock, Mutex};

use tokio::sync::{mpsc, watch};

use crate::net::socket::Socket;
use crate::prober::Prober;
use crate::protocol::Findings;

/// A rank, what it has found, and where it waits for the outcome.
pub type Report = (u32, Findings, Socket);

pub struct Reports {
    pub sender: mpsc::UnboundedSender<Report>,
    /// Rank 0 takes it to collect them.
    pub inbox: Mutex<Option<mpsc::UnboundedReceiver<Report>>>,
}

pub struct PeerProbe {
    pub prober: Option<Arc<dyn Prober>>,
    /// Few communicators have a probe.
    pub reports: LazyLock<Reports>,
    /// What the communicator does without, and why, on rank 0.
    pub warnings: Mutex<Vec<String>>,
    has_ended: watch::Sender<bool>,
}

impl PeerProbe {
    pub fn new(prober: Option<Arc<dyn Prober>>) -> Self {
        let reports: LazyLock<_> = LazyLock::new(|| {
            let (sender, inbox) = mpsc::unbounded_channel();
            Reports { sender, inbox: Mutex::new(Some(inbox)) }
        });
        Self { prober, reports, warnings: Mutex::default(), has_ended: watch::Sender::new(false) }
    }

    pub fn end(&self) {
        self.has_ended.send_replace(true);
    }

    pub async fn until_ended(&self) {
        let _ = self.has_ended.subscribe().wait_for(|&has_ended| has_ended).await;
    }
}
