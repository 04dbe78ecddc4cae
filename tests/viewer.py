import base64
import json

import numpy as np


class Viewer:
    """Polls a page's real callback over HTTP, as the browser does, and keeps what it was sent."""

    def __init__(self, client, page, search="", headers=None):
        self.client, self.page, self.search, self.headers = client, page, search, headers
        self.shown = {}
        dependencies = client.get("/_dash-dependencies").json
        self._callback = next(each for each in dependencies if f"{page}-seen.data" in each["output"])

    def poll(self):
        """The ids of what changed."""
        outputs = [
            dict(zip(["id", "property"], each.rsplit(".", 1), strict=True))
            for each in self._callback["output"].strip(".").split("...")
        ]
        poll, search = self._callback["inputs"]
        body = {
            "output": self._callback["output"],
            "outputs": outputs,
            "inputs": [poll | {"value": 1}, search | {"value": self.search}],
            "state": [
                self._callback["state"][0] | {"value": self.shown.get(f"{self.page}-seen", {}).get("data")}
            ],
            "changedPropIds": [],
        }
        answer = self.client.post("/_dash-update-component", json=body, headers=self.headers)
        assert answer.status_code in (200, 204), answer.text
        changed = answer.json["response"] if answer.status_code == 200 else {}
        for id, properties in changed.items():
            self.shown.setdefault(id, {}).update(properties)
        return set(changed)

    def text(self, id=None):
        return json.dumps(self.shown[id] if id else self.shown, ensure_ascii=False)

    def figure(self, id):
        """The first figure in a slot, with its arrays unpacked."""
        found = []

        def unpack(value):
            if "bdata" in value:
                return np.frombuffer(base64.b64decode(value["bdata"]), value["dtype"])
            if "layout" in value and "data" in value:
                found.append(value)
            return value

        json.loads(self.text(id), object_hook=unpack)
        return found[0]
