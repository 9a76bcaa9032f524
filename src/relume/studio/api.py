"""The requests that the page makes. They are not a public interface."""

import asyncio
import functools
import json
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from relume.errors import RelumeError
from relume.logs import MessageHandler
from relume.pipeline.canvas import MOST_LINES
from relume.pipeline.controls import PRESETS, RANGES, WHOLE_RANGES, load_preset, to_toml
from relume.studio import schemas
from relume.studio.exports import Exports, ExportTask
from relume.studio.library import CHANNELS, Item, Library, as_rgba
from relume.studio.preview import Models, Previews
from relume.studio.schemas import MEGABYTE, chunks, read_body

_BYTES = "application/octet-stream"


def _describe(item: Item) -> dict[str, object]:
    source = item.source
    return {
        "id": item.id,
        "name": item.name,
        "width": source.size.width,
        "height": source.size.height,
        "frames": source.frames,
        "seconds": source.seconds,
        "formats": list(source.targets),
        "mask": item.mask.describe(),
        "maskName": item.mask_name,
        "notes": [item.reword(note) for note in item.notes],
    }


def _check_frame(item: Item, index: int) -> None:
    if index >= item.source.frames:
        raise schemas.invalid("frame", f"the last one is {item.source.frames - 1}")


class Api:
    def __init__(
        self, folder: Path, models: Models, messages: MessageHandler, upload_megabytes: int
    ) -> None:
        self._models, self._messages, self._upload_megabytes = models, messages, upload_megabytes
        self._previews = Previews(models)
        self._library = Library(folder, messages)
        self._library.add_example()
        self.exports = Exports(folder, models, messages)
        self._session = secrets.token_hex(8)
        self._decoder, self._network = asyncio.Lock(), asyncio.Lock()

    def routes(self) -> list[Route]:
        table: dict[str, Callable[[Request], object]] = {
            "GET /studio": self._studio,
            "POST /items": self._upload,
            "DELETE /items/{item}": self._close_item,
            "GET /items/{item}/thumbnail": self._thumbnail,
            "POST /items/{item}/frame": self._frame,
            "POST /items/{item}/edit": self._edit,
            "GET /items/{item}/mask": self._mask,
            "POST /items/{item}/mask": self._change_mask,
            "POST /items/{item}/command": self._command,
            "POST /items/{item}/export": self._export,
            "GET /exports": self._exports,
            "GET /exports/{export}": self._download,
            "POST /exports/{export}/cancel": self._cancel,
            "DELETE /exports/{export}": self._remove_export,
            "POST /presets/read": self._read_preset,
            "POST /presets/write": self._write_preset,
        }
        return [
            Route(f"/api{line.split()[1]}", endpoint, methods=line.split()[:1])
            for line, endpoint in table.items()
        ]

    def _item(self, request: Request) -> Item:
        return self._library[request.path_params["item"]]

    def _studio(self, _: Request) -> Response:
        models = {
            source: {"name": model.name, "controls": sorted(model.controls)}
            for source, model in self._models.loaded.items()
        }
        return JSONResponse(
            {
                "session": self._session,
                "models": list(models.items()),
                "presets": {name: vars(controls) for name, controls in PRESETS.items()},
                "ranges": RANGES | WHOLE_RANGES,
                "mostLines": MOST_LINES,
                "uploadMegabytes": self._upload_megabytes,
                "items": [_describe(item) for item in list(self._library.items.values())],
            }
        )

    async def _upload(self, request: Request) -> Response:
        name, limit = request.query_params.get("name", ""), self._upload_megabytes
        free = shutil.disk_usage(self._library.folder).free // 2
        if limit * MEGABYTE < free:
            most, cure = limit * MEGABYTE, f"the limit of {limit} MB. Raise it with --upload-limit"
        else:  # its export needs room too
            most, cure = free, "half the space left in the temporary folder. Free some"
        refusal = f"The file is larger than {cure}, or use relume render."
        with self._library.place_for(name) as path:
            async with await anyio.open_file(path, "wb") as file:
                async for chunk in chunks(request, most, refusal):
                    await file.write(chunk)
            item = await run_in_threadpool(self._library.add, path, name)
        return JSONResponse(_describe(item))

    def _close_item(self, request: Request) -> Response:
        item = self._item(request)
        if self.exports.needs(item):
            raise RelumeError(f"{item.name} is being exported. Cancel that first, or let it end.")
        self._library.remove(item)
        return JSONResponse(None)

    def _thumbnail(self, request: Request) -> Response:
        return FileResponse(self._item(request).thumbnail)

    async def _in_turn(
        self, request: Request, turn: asyncio.Lock, work: Callable[[], bytes]
    ) -> Response:
        """The page hangs up on a request that has gone stale, and then its work is never begun."""
        item = self._item(request)

        def respond() -> Response:
            with self._messages.collect() as notes:
                try:
                    data = work()
                except RelumeError as error:
                    raise RelumeError(item.reword(str(error))) from error
            news = [item.reword(note) for note in notes if note not in item.notes]
            return Response(data, headers={"X-Notes": json.dumps(news)}, media_type=_BYTES)

        async with turn:
            if await request.is_disconnected():
                return Response(status_code=204)
            return await run_in_threadpool(respond)

    async def _frame(self, request: Request) -> Response:
        item = self._item(request)
        index = schemas.FrameRequest.parse(await read_body(request)).frame
        _check_frame(item, index)
        return await self._in_turn(
            request, self._decoder, lambda: as_rgba(self._previews.frame(item, index)).tobytes()
        )

    async def _edit(self, request: Request) -> Response:
        item, body = self._item(request), schemas.EditRequest.parse(await read_body(request))
        _check_frame(item, body.frame)
        edit = functools.partial(self._previews.edit, item, body.frame, body.model, body.controls)
        return await self._in_turn(request, self._network, edit)

    def _mask(self, request: Request) -> Response:
        mask = self._item(request).mask
        with mask.lock:
            if not mask.path:
                raise HTTPException(404, "Nothing is painted on this file.")
            return Response(mask.path.read_bytes(), media_type="image/png")

    async def _change_mask(self, request: Request) -> Response:
        mask, body = self._item(request).mask, await read_body(request)
        actions: dict[str, Callable[[], None]] = {
            "paint": lambda: mask.paint(schemas.Stroke.parse(body)),
            "invert": lambda: mask.invert(CHANNELS[schemas.InvertRequest.parse(body).channels]),
            "clear": mask.clear,
            "undo": lambda: mask.step(-1),
            "redo": lambda: mask.step(1),
        }
        await run_in_threadpool(actions[schemas.MaskRequest.parse(body).action])
        return JSONResponse(await run_in_threadpool(mask.describe))

    async def _export_task(self, request: Request) -> ExportTask:
        item, body = self._item(request), schemas.ExportRequest.parse(await read_body(request))
        self._models[body.model]  # refused now, and not in the queue
        if body.format not in item.source.targets:
            raise schemas.invalid("format", f"it must be one of {', '.join(item.source.targets)}")
        return ExportTask(item, body.model, body.controls, item.source.targets[body.format])

    async def _command(self, request: Request) -> Response:
        return JSONResponse((await self._export_task(request)).command(self._models.options))

    async def _export(self, request: Request) -> Response:
        export = await run_in_threadpool(self.exports.add, await self._export_task(request))
        return JSONResponse(export.describe())

    def _exports(self, _: Request) -> Response:
        return JSONResponse([export.describe() for export in list(self.exports.all.values())])

    def _download(self, request: Request) -> Response:
        export = self.exports[request.path_params["export"]]
        if export.state != "done":
            raise HTTPException(404, "That export has not finished.")
        return FileResponse(export.output, media_type=_BYTES, filename=export.task.output_name)

    def _cancel(self, request: Request) -> Response:
        self.exports.cancel(self.exports[request.path_params["export"]])
        return JSONResponse(None)

    def _remove_export(self, request: Request) -> Response:
        self.exports.remove(self.exports[request.path_params["export"]])
        return JSONResponse(None)

    async def _read_preset(self, request: Request) -> Response:
        refusal = "That file is far too large to be a preset. Choose a .toml file."
        data = b"".join([chunk async for chunk in chunks(request, MEGABYTE, refusal)])
        path = self._library.folder / f"{secrets.token_hex(8)}.toml"
        try:
            path.write_bytes(data)
            return JSONResponse(vars(load_preset(path)))
        except RelumeError as error:
            name = request.query_params.get("name", "")
            raise RelumeError(str(error).replace(str(path), name)) from error
        finally:
            path.unlink(missing_ok=True)

    async def _write_preset(self, request: Request) -> Response:
        body = schemas.PresetRequest.parse(await read_body(request))
        return JSONResponse(to_toml(body.controls))
