"""The driver for Ascend NPUs, over CANN's ACL and HCCL. Select it with `NPURT_DRIVER=acl`.

It has been tested against a stand-in for those libraries, and has not run on Ascend hardware.
"""

from npurt_acl._driver import AclDriver

__all__ = ["AclDriver"]
