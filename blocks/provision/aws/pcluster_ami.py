"""The nodes' AMI, which ParallelCluster builds on a parent such as a Deep Learning AMI."""

from blocks.provision.aws.account import Account, Reply
from blocks.provision.aws.pcluster import Pcluster
from blocks.provision.aws.pcluster_config import image_config, image_id
from blocks.provision.aws.prerequisites import Foundation
from blocks.provision.aws.stacks import describe_stack
from blocks.provision.fields import ParallelClusterFields
from blocks.provision.provisioner import ProvisionReport
from blocks.provision.waiting import Pending, wait
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

_ID_TAG = "parallelcluster:image_id"


class CustomAmi:
    def __init__(self, settings: ParallelClusterFields, account: Account) -> None:
        self._settings, self._account, self._pcluster = settings, account, Pcluster(settings)
        self._id = image_id(settings)

    def ensure(self, foundation: Foundation, report: ProvisionReport) -> str:
        if not self._describe(self._id):
            rollback = str(self._settings.rollback).lower()
            options = ("--image-id", self._id, "--rollback-on-failure", rollback, "--image-configuration")
            self._pcluster.submit("build-image", *options, config=image_config(self._settings, foundation))
            report.note(f"Building the AMI {self._id}.")
        return wait(f"AMI {self._id}", self._built, report, self._settings.timeout)

    def inventory(self, storage: bool) -> dict[str, str]:
        """List what exists, by image id.

        A finished AMI is kept with the storage, since it takes most of an hour to build.
        """
        found = {}
        build = describe_stack(self._account, self._id)
        if build and self._account.owns(build.get("Tags")):
            found[self._id] = f"the build of the AMI {self._id} ({build['StackStatus']}), paid while it runs"
        filters = self._account.tag_filter
        for image in self._account.each("ec2", "describe_images", "Images", Owners=["self"], Filters=filters):
            for name in (tag["Value"] for tag in image["Tags"] if tag["Key"] == _ID_TAG):
                found.pop(name, None)
                if storage:
                    found[name] = f"AMI {image['ImageId']} ({name}), paid by its size"
        return found

    def delete(self, report: ProvisionReport, storage: bool) -> None:
        for name in self.inventory(storage):
            self._pcluster.call("delete-image", "--image-id", name)

            def look(name: str = name) -> Pending | None:
                image = self._describe(name)
                if image and image["imageBuildStatus"] == "DELETE_FAILED":
                    raise Mistake(f"Can't delete the AMI {name}: {_reason(image)}")
                return Pending(image["imageBuildStatus"]) if image else None

            wait(f"AMI {name} to go", look, report, self._settings.timeout)

    def _describe(self, name: str) -> Reply | None:
        return self._pcluster.describe("describe-image", "--image-id", name)

    def _built(self) -> str | Pending:
        image = self._describe(self._id) or {"imageBuildStatus": "gone"}
        status = image["imageBuildStatus"]
        if status == "BUILD_COMPLETE" and image.get("ec2AmiInfo", {}).get("state") == "AVAILABLE":
            return image["ec2AmiInfo"]["amiId"]
        if status in ("BUILD_IN_PROGRESS", "BUILD_COMPLETE"):
            return Pending(image.get("imagebuilderImageStatus") or status)
        raise Mistake(
            f"The AMI {self._id} is {status}: {_reason(image)}\n"
            f"`pcluster list-image-log-streams --image-id {self._id} --region {self._settings.region}` finds "
            "its log. `pretrain-flows teardown` clears the way for another build.",
            Cause.AMI,
        )


def _reason(image: Reply) -> str:
    return image.get("imagebuilderImageStatusReason") or image.get(
        "cloudformationStackStatusReason", "no reason"
    )
