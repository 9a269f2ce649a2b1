-- The backends that are worth scoring, so that the work does not grow with the fleet.
--
-- `fleet` is how the rules read the state:
--   backend(address)            the backend; one that is unknown has no state
--   range(pool, first, count)   its members by pool_score, from rank 0: [{address, floor: that score}]
--   count(pool, floor)          how many of them have this pool_score
--   turn(pool)                  the counter by which its ties rotate
--include lib/scheduling/score
--export shortlist

-- How many members of each pool share the lowest pool_score, and how many in all.
local function count_ties(fleet, pools, pages, size)
  local lowest, counts, total = FULL, {}, 0
  for _, page in ipairs(pages) do
    lowest = math.min(lowest, page[1] and page[1].floor or FULL)
  end
  for i, page in ipairs(pages) do
    local count = 0
    while lowest < FULL and page[count + 1] and page[count + 1].floor == lowest do
      count = count + 1
    end
    counts[i] = count == size and fleet.count(pools[i], lowest) or count
    total = total + counts[i]
  end
  return counts, total
end

-- Returns up to `size` of the tied backends, starting with the one whose turn it is, each with
-- the `turn` that it would take. Each pool has its own counter: a shared one would always pair
-- the same prefiller and decoder.
local function ties_in_turn(fleet, pools, pages, size)
  local counts, total = count_ties(fleet, pools, pages, size)
  local ties, last_turn = {}, total > 1 and fleet.turn(pools[1])
  for step = 1, last_turn and math.min(total, size) or 0 do
    local i, rank = 1, (last_turn + step) % total
    while rank >= counts[i] do
      i, rank = i + 1, rank - counts[i]
    end
    if not pages[i][rank + 1] then
      for offset, member in ipairs(fleet.range(pools[i], rank, size)) do
        pages[i][rank + offset] = member
      end
    end
    ties[step] = pages[i][rank + 1]
    ties[step].turn = last_turn + step
  end
  return ties
end

-- Returns the best `size` of each pool, and whether the pools may have others with room.
local function shortlist(fleet, pools, size)
  local pages, has_more = {}, false
  for i, pool in ipairs(pools) do
    pages[i] = fleet.range(pool, 0, size)
    has_more = has_more or (#pages[i] == size and pages[i][size].floor < FULL)
  end
  local list = ties_in_turn(fleet, pools, pages, size)
  for _, page in ipairs(pages) do
    for _, member in ipairs(page) do
      list[#list + 1] = not member.turn and member or nil
    end
  end
  return list, has_more
end
