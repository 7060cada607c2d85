"""The real Prometheus, set up as the Compose file has it but for its addresses and its pace."""

import time

import requests
import yaml

from services.harness import CONFIGS, Service, eventually


class Prometheus(Service):
    ready_line = "Server is ready"

    def __init__(self, folder, collector):
        config = yaml.safe_load((CONFIGS / "compose" / "prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["rule_files"] = [str(CONFIGS / name) for name in config["rule_files"]]
        target = f"127.0.0.1:{collector.ports['PROMETHEUS_PORT']}"
        config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        super().__init__("prometheus", [], folder, ["PORT"], {})
        self._address = f"127.0.0.1:{self.ports['PORT']}"
        composed = yaml.safe_load((CONFIGS / "compose.yaml").read_text())["services"]["prometheus"]
        self._arguments = [
            *(word for word in composed["command"] if not word.startswith("--config.file=")),
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={self._address}",
        ]

    def get(self, path, **parameters):
        answer = requests.get(f"http://{self._address}/api/v1/{path}", parameters, timeout=30)
        assert answer.ok, answer.text
        assert "warnings" not in answer.json()
        return answer.json()["data"]

    def query(self, expression, at=None):
        """Pairs of labels and value."""
        found = self.get("query", query=expression, time=at)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def values(self, expression, label, at=None):
        pairs = self.query(expression, at)
        found = {labels[label]: value for labels, value in pairs}
        assert len(found) == len(pairs)
        return found

    def next_scrape(self):
        """The time of a scrape that has all that the Collector has now."""
        now = time.time()

        def later():
            return [at for _, at in self.query("timestamp(up) and up == 1") if at > now]

        return eventually(later, "a scrape")[0]
