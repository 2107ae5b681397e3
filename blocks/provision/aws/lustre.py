"""FSx for Lustre. It belongs to no stack and no cluster, so that checkpoints outlive both."""

from dataclasses import dataclass

from blocks.provision.aws.account import Account, AwsRefusal, Reply
from blocks.provision.provisioner import ProvisionReport
from blocks.provision.shapes import require_same
from blocks.provision.waiting import Pending, wait
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint

MOUNT = "/fsx"
_USABLE = ("AVAILABLE", "UPDATING")


@dataclass(frozen=True)
class FileSystem:
    id: str
    dns_name: str
    mount_name: str


class Lustre:
    def __init__(self, account: Account) -> None:
        self._account, self._settings = account, account.settings

    def ours(self) -> list[Reply]:
        systems = self._account.each("fsx", "describe_file_systems", "FileSystems")
        return [system for system in systems if self._account.owns(system.get("Tags"))]

    def request(self, subnet: str, security_group: str) -> Reply:
        return {
            # Makes the call safe to repeat, also for a rival flow.
            "ClientRequestToken": fingerprint(self._account.mark, subnet),
            "FileSystemType": "LUSTRE",
            "FileSystemTypeVersion": "2.15",
            "StorageType": "SSD",
            "StorageCapacity": self._settings.storage_gib,
            "SubnetIds": [subnet],
            "SecurityGroupIds": [security_group],
            "LustreConfiguration": {
                "DeploymentType": "PERSISTENT_2",
                "PerUnitStorageThroughput": self._settings.storage_throughput,
                "DataCompressionType": "LZ4",
            },
            "Tags": self._account.tags,
        }

    def import_request(self, file_system: str) -> Reply:
        """PERSISTENT_2 takes no ImportPath. Nothing is ever exported, so the bucket stays as it is."""
        return {
            "FileSystemId": file_system,
            "FileSystemPath": "/import",
            "DataRepositoryPath": self._settings.import_path,
            "BatchImportMetaDataOnCreate": True,
            "S3": {"AutoImportPolicy": {"Events": ["NEW", "CHANGED"]}},
            "Tags": self._account.tags,
        }

    def check(self, subnet: str) -> str:
        """The id of the file system to use, if it exists. `subnet` is empty if that is yet to be made."""
        if named := self._settings.file_system:
            system = self._describe(named)
            if not system or system["FileSystemType"] != "LUSTRE":
                raise Mistake(f"There is no FSx for Lustre file system {named} in {self._settings.region}.")
            return named
        for system in self.ours():
            if system["Lifecycle"] != "DELETING":
                wanted = _shape(self.request(subnet or "a new one", ""))
                require_same(f"The file system {system['FileSystemId']}", _shape(system), wanted)
                return system["FileSystemId"]
        return ""

    def begin(self, subnet: str, security_group: str, report: ProvisionReport) -> str:
        if existing := self.check(subnet):
            return existing
        # One that is on its way out would answer to the same token.
        self._await_deletion(report)
        reply = self._account.call("fsx", "create_file_system", **self.request(subnet, security_group))
        report.note(f"Creating the {describe(reply['FileSystem'])}.")
        return reply["FileSystem"]["FileSystemId"]

    def finish(self, file_system: str, report: ProvisionReport) -> FileSystem:
        def look() -> Reply | Pending:
            system = self._describe(file_system) or {"Lifecycle": "CREATING"}
            return _usable(f"The file system {file_system}", system)

        system = wait(f"file system {file_system}", look, report, self._settings.timeout)
        if self._settings.import_path:
            self._import(file_system, report)
        return FileSystem(file_system, system["DNSName"], system["LustreConfiguration"]["MountName"])

    def delete(self, report: ProvisionReport) -> None:
        for system in self.ours():
            if system["Lifecycle"] != "DELETING":
                self._account.call("fsx", "delete_file_system", FileSystemId=system["FileSystemId"])
        self._await_deletion(report)
        if left := self.ours():
            raise Mistake(
                f"FSx didn't delete the {describe(left[0])}: it is {left[0]['Lifecycle']}.", Cause.STORAGE
            )

    def _await_deletion(self, report: ProvisionReport) -> None:
        def look() -> Pending | None:
            return Pending("DELETING") if any(it["Lifecycle"] == "DELETING" for it in self.ours()) else None

        wait("the file system to go", look, report, self._settings.timeout)

    def _import(self, file_system: str, report: ProvisionReport) -> None:
        request = self.import_request(file_system)

        def link() -> Reply | None:
            filters = [{"Name": "file-system-id", "Values": [file_system]}]
            links = self._account.each(
                "fsx", "describe_data_repository_associations", "Associations", Filters=filters
            )
            return next((each for each in links if each["FileSystemPath"] == request["FileSystemPath"]), None)

        if existing := link():
            have, want = ({"import_path": it["DataRepositoryPath"].rstrip("/")} for it in (existing, request))
            require_same(f"The file system {file_system}", have, want)
        else:
            self._account.call("fsx", "create_data_repository_association", **request)
        subject = f"import of {self._settings.import_path}"
        wait(
            f"the {subject}",
            lambda: _usable(f"The {subject}", link() or {"Lifecycle": "CREATING"}),
            report,
            self._settings.timeout,
        )

    def _describe(self, file_system: str) -> Reply | None:
        try:
            systems = self._account.call("fsx", "describe_file_systems", FileSystemIds=[file_system])
        except AwsRefusal as refusal:
            if refusal.code == "FileSystemNotFound":
                return None
            raise
        return next(iter(systems["FileSystems"]), None)


def describe(system: Reply) -> str:
    return f"file system {system['FileSystemId']} (FSx for Lustre, {system['StorageCapacity']} GiB)"


def _shape(system: Reply) -> Reply:
    return {
        "storage_gib": system["StorageCapacity"],
        "storage_throughput": system["LustreConfiguration"].get("PerUnitStorageThroughput"),
        "subnet": system["SubnetIds"][0],
    }


def _usable(subject: str, resource: Reply) -> Reply | Pending:
    state = resource["Lifecycle"]
    if state == "CREATING":
        return Pending(state)
    if state not in _USABLE:
        reason = resource.get("FailureDetails", {}).get("Message", "FSx gave no reason.")
        raise Mistake(f"{subject} is {state}: {reason}", Cause.STORAGE)
    return resource
