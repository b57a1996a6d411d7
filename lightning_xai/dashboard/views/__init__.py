"""The answers to the page's questions. A question is a JSON list: the name of a view, and its arguments."""

import json
from typing import Any

from lightning_xai.dashboard.views.galleries import GalleryViews
from lightning_xai.dashboard.views.maps import MapViews
from lightning_xai.dashboard.views.passes import PassViews
from lightning_xai.dashboard.views.runs import RunViews
from lightning_xai.dashboard.views.sample import SampleView
from lightning_xai.records.evidence import as_json

_GROUPS = RunViews, PassViews, GalleryViews, MapViews, SampleView
_VIEWS = {name for group in _GROUPS for name in vars(group) if not name.startswith("_")}


class Views(RunViews, PassViews, GalleryViews, SampleView):
    """Each public method of its bases is a view. `run` and `number` name a pass."""

    def answer(self, question: str) -> dict[str, Any]:
        """Return a view as plain data, or `{"error": why}`."""
        try:
            view, *arguments = json.loads(question)
            if view not in _VIEWS:
                raise ValueError(f"There is no view {view!r}.")
            return dict(as_json(getattr(self, view)(*arguments)))
        except (ValueError, TypeError, LookupError, OSError) as error:
            return {"error": str(error)}
