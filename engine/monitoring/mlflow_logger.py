"""MLflow, from the `mlflow` extra."""

import re
import sys
import time

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param

from pmoe import folders
from pmoe.address import without_credentials
from pmoe.engine.config.sections import MlflowConfig
from pmoe.engine.monitoring.logger import Logger, RunInfo, earlier_id
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.errors import Stopped, UserError


def _name(tag: str) -> str:
    """Groups are named by users, and MLflow takes few signs."""
    return re.sub(r"[^\w ./-]", "_", tag)


class Mlflow(Logger):
    Config = MlflowConfig

    def __init__(self, config: MlflowConfig) -> None:
        self.config = config

    def start(self, run: RunInfo) -> None:
        file = run.folder / "mlflow-id"
        try:
            self.client = MlflowClient()
            self.id = earlier_id(file, run) or self._new_run(run)
            self.client.update_run(self.id, "RUNNING")
        except MlflowException as error:
            raise UserError(
                f"log.loggers=mlflow: {error}; check MLFLOW_TRACKING_URI, "
                f"and for a new MLflow run remove {file}"
            ) from error
        folders.write(file, self.id)

    def _new_run(self, run: RunInfo) -> str:
        found = self.client.get_experiment_by_name(self.config.experiment)
        experiment = found.experiment_id if found else self.client.create_experiment(self.config.experiment)
        new = self.client.create_run(experiment, run_name=run.folder.resolve().name).info.run_id
        self.client.log_batch(new, params=[Param(_name(key), str(value)) for key, value in run.keys.items()])
        return new

    def log(self, step: int, metrics: Metrics) -> None:
        now = int(1000 * time.time())
        # In the background, where a server that is slow or gone does not stop the run.
        self.client.log_batch(
            self.id, [Metric(_name(t), v, now, step) for t, v in metrics.items()], synchronous=False
        )

    def close(self) -> None:
        ending = sys.exception()
        status = "FINISHED" if ending is None else "KILLED" if isinstance(ending, Stopped) else "FAILED"
        try:
            # This waits for what is still to be sent.
            self.client.set_terminated(self.id, status)
        except MlflowException as error:
            print(
                without_credentials(f"warning: MLflow did not take the end of the run: {error}"),
                file=sys.stderr,
            )
