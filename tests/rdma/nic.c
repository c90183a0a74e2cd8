/* Prints the card that a copy of the first fi_info describes. */
#include <rdma/fabric.h>
#include <stdio.h>

int main(void)
{
	struct fi_info *list;
	if (fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, NULL, &list))
		return 1;
	struct fi_info *info = fi_dupinfo(list);
	fi_freeinfo(list);
	struct fid_nic *nic = NULL;
	if (info->nic && fi_control(&info->nic->fid, FI_DUP, &nic))
		return 1;
	fi_freeinfo(info);
	if (!nic)
		return puts("none") < 0;
	struct fi_pci_attr pci = nic->bus_attr->attr.pci;
	if (nic->bus_attr->bus_type == FI_BUS_PCI && nic->link_attr->state == FI_LINK_UP)
		printf("%s %s %04x:%02x:%02x.%x %zu %zu\n", nic->device_attr->name, nic->link_attr->network_type, pci.domain_id,
		       pci.bus_id, pci.device_id, pci.function_id, nic->link_attr->speed, nic->link_attr->mtu);
	return fi_close(&nic->fid);
}
