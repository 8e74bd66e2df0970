//! Asking a peer for exported memory, and answering such requests.

use std::sync::Arc;

use anyccl_hal::ExportedMemory;
use anyccl_transport::LinkError;

use super::request::{fail_for_lack, refusal, request_for_link};
use crate::export::{Import, ImportRequest, WindowPart};
use crate::link_key::LinkKey;
use crate::net::handshake::HandshakeError;
use crate::net::socket::Socket;
use crate::net::thread::run_blocking;
use crate::protocol::{Answer, Request};
use crate::state::CommState;

pub async fn import_memory(comm: Arc<CommState>, link: LinkKey) {
    let request = Request::Import(LinkKey { peer: comm.rank, ..link });
    let answer = match request_for_link(&comm, link, &request).await {
        Ok((Answer::Exported(bytes), socket)) => Ok(Import::arrived(bytes, socket)),
        Ok(_) => Err(LinkError::Garbled),
        Err(error) => Err(error),
    };
    comm.imports.settle(link, answer);
}

pub async fn export_memory(
    comm: &CommState,
    link: LinkKey,
    socket: Socket,
) -> Result<(), HandshakeError> {
    let exporter = comm.exporter.clone().filter(|_| comm.peers.is_direct(comm.rank, link.peer));
    let (exporter, size) = (exporter.ok_or(HandshakeError::Unrecognized)?, comm.peers.slot_size);
    let request = ImportRequest::new(socket);
    // A driver may block, and this thread serves every communicator.
    let exported = async {
        let export = request.export()?;
        run_blocking(move || exporter.export(link, size, export)).await
    };
    tokio::select! {
        biased;
        () = comm.status.until_settled() => {}
        exported = exported => match exported {
            Ok(Ok(ExportedMemory { bytes, descriptor })) => {
                return Ok(request.answer(&Answer::Exported(bytes), descriptor).await?);
            }
            Ok(Err(failure)) => comm.fail(failure),
            Err(error) => fail_for_lack(comm, link, &error),
        },
    }
    Ok(request.answer(&refusal(comm).unwrap_or(Answer::Aborted), None).await?)
}

pub async fn export_window(
    comm: &CommState,
    part: WindowPart,
    socket: Socket,
) -> Result<(), HandshakeError> {
    let window_service = comm.status.window_service.get().filter(|_| socket.is_unix());
    let request = ImportRequest::new(socket);
    let (answer, descriptor) = match window_service
        .zip(request.export().ok())
        .and_then(|(window_service, export)| window_service.export(part, export))
    {
        Some(ExportedMemory { bytes, descriptor }) => (Answer::Exported(bytes), descriptor),
        None => (Answer::Unavailable, None),
    };
    Ok(request.answer(&answer, descriptor).await?)
}
