/* An MPI program that uses SESSIONS, or else spawns a child on the host that its argument names. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef SESSIONS
int main(void)
{
	MPI_Session session;
	MPI_Group group;
	MPI_Comm all;
	int one = 1, sum;

	MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
	MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
	MPI_Comm_create_from_group(group, "needs", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &all);
	MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, all);
	printf("the sum is %d\n", sum);
	MPI_Comm_free(&all);
	MPI_Group_free(&group);
	return MPI_Session_finalize(&session);
}
#else
int main(int argc, char **argv)
{
	MPI_Comm others, all;
	MPI_Info where;
	int one = 1, sum;

	if (argc == 1 && system("cat /proc/self/maps >child"))
		return 1;
	MPI_Init(&argc, &argv);
	MPI_Comm_get_parent(&others);
	if (others == MPI_COMM_NULL) {
		MPI_Info_create(&where);
		MPI_Info_set(where, "host", argv[1]);
		MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 1, where, 0, MPI_COMM_WORLD, &others, MPI_ERRCODES_IGNORE);
	}
	MPI_Intercomm_merge(others, argc == 1, &all);
	MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, all);
	printf("the sum is %d\n", sum);
	MPI_Comm_free(&all);
	MPI_Comm_disconnect(&others);
	return MPI_Finalize();
}
#endif
