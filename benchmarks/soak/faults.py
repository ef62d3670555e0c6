"""Each function injects one fault, and then repairs only what an operator or a supervisor would."""

import signal
import time
from collections.abc import Callable
from random import Random

from benchmarks.soak.deployment import NODE_TIMEOUT_MILLISECONDS, Deployment, RedisNode

FAILOVER_SECONDS = 2.5 * NODE_TIMEOUT_MILLISECONDS / 1000


def _choose_node(deployment: Deployment, random: Random, *, primary: bool) -> RedisNode:
    return random.choice([node for node in deployment.nodes if node.is_primary() == primary])


def kill_a_service(deployment: Deployment, random: Random) -> None:
    service = random.choice(deployment.services)
    service.kill()
    service.start()


def kill_the_trainer(deployment: Deployment, random: Random) -> None:
    deployment.trainer.kill()
    deployment.trainer.start()


def kill_a_primary(deployment: Deployment, random: Random) -> None:
    node = _choose_node(deployment, random, primary=True)
    node.kill()
    time.sleep(FAILOVER_SECONDS)
    node.start()


def pause_a_primary(deployment: Deployment, random: Random) -> None:
    node = _choose_node(deployment, random, primary=True)
    node.popen.send_signal(signal.SIGSTOP)
    time.sleep(FAILOVER_SECONDS)
    node.popen.send_signal(signal.SIGCONT)


def kill_a_primary_whose_replica_lags(deployment: Deployment, random: Random) -> None:
    """The replica misses its primary's last writes, and is then promoted."""
    replica = _choose_node(deployment, random, primary=False)
    port = replica.client.info("replication")["master_port"]
    primary = next(node for node in deployment.nodes if node.port == port)
    replica.popen.send_signal(signal.SIGSTOP)
    time.sleep(2)
    primary.kill()
    replica.kill()  # which discards its socket's buffer
    replica.start()
    time.sleep(1)
    replica.run_cluster_command("FAILOVER", "TAKEOVER")
    time.sleep(1)
    primary.start()


def kill_a_redis_replica(deployment: Deployment, random: Random) -> None:
    node = _choose_node(deployment, random, primary=False)
    node.kill()
    time.sleep(3)
    node.start()


def fail_over_manually(deployment: Deployment, random: Random) -> None:
    _choose_node(deployment, random, primary=False).run_cluster_command("FAILOVER")
    time.sleep(2)


def fill_a_primarys_disk(deployment: Deployment, random: Random) -> None:
    node = _choose_node(deployment, random, primary=True)
    with node.simulate_full_disk():
        time.sleep(FAILOVER_SECONDS + 2)
    if node.popen.poll() is not None:
        node.start()


def fill_the_disks_of_a_service_and_the_trainer(deployment: Deployment, random: Random) -> None:
    with (
        deployment.trainer.simulate_full_disk(),
        random.choice(deployment.services).simulate_full_disk(),
    ):
        time.sleep(15)


def roll_back(deployment: Deployment, random: Random) -> None:
    if deployment.services[0].request_json("GET", "/models")["previous"]:
        deployment.run_command("models", "rollback")


def activate_another_model(deployment: Deployment, random: Random) -> None:
    service = random.choice(deployment.services)
    version = random.choice(service.request_json("GET", "/models")["models"])["version"]
    service.request_json("POST", f"/models/{version}/activate")


FAULTS: list[Callable[[Deployment, Random], None]] = [
    kill_a_service,
    kill_the_trainer,
    kill_a_primary,
    pause_a_primary,
    kill_a_primary_whose_replica_lags,
    kill_a_redis_replica,
    fail_over_manually,
    fill_a_primarys_disk,
    fill_the_disks_of_a_service_and_the_trainer,
    roll_back,
    activate_another_model,
]
