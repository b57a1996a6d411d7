"""The TensorBoard plugin. TensorBoard imports this file at every start, so the rest is imported on use."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug.wrappers import Request

from lightning_xai.dashboard.bundle import script

if TYPE_CHECKING:
    from lightning_xai.dashboard.views import Views


class XAIPlugin(TBPlugin):
    """Serves the page, and the views of the stored runs under the log directory."""

    plugin_name = "xai"

    def __init__(self, context: TBContext) -> None:
        self._logdir = context.logdir

    @cached_property
    def _views(self) -> "Views":
        from lightning_xai.dashboard.library import Library
        from lightning_xai.dashboard.views import Views

        return Views(Library.under(self._logdir))

    def is_active(self) -> bool:
        """Show the tab even before the first pass, so that it can fill while training runs."""
        return bool(self._logdir)

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/index.js", tab_name="XAI", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        return {"/index.js": Request.application(self._script), "/view": Request.application(self._view)}

    def _script(self, request: Request) -> Any:
        return Respond(request, f"{script()}\nexport {{ render }};", "text/javascript")

    def _view(self, request: Request) -> Any:
        answer = self._views.answer(request.args.get("ask", ""))
        return Respond(request, answer, "application/json", code=400 if "error" in answer else 200)
